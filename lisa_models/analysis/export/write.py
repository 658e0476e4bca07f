"""A model as an ONNX file, which appears only once it has passed its check."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import onnx_ir
import torch
from torch import nn

from lisa_models.analysis.export import check, graph, landmarks
from lisa_models.analysis.export.subject import Size, Subject
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.ops.landmark import placeholder
from lisa_models.runtime.files import atomic_write
from lisa_models.storage.folder_config import public_name

FORMAT_VERSION = 1  # of the metadata
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf's limit is 2³¹, and the graph needs room too
MAX_ADDED_PIXELS = 2048**2  # of a check that nobody asked for


@dataclass(frozen=True)
class Request:
    output: Path
    tolerance: float = 1e-4
    fixed_size: bool = False
    int8_pictures: Sequence[Path] = ()  # with none, the file stays in fp32
    min_cosine: float = 0.98

    def __post_init__(self) -> None:
        if self.output.suffix != ".onnx":
            raise InputError(f"--output must name a file that ends in .onnx, not {self.output}")
        require_free(self.output)
        if not self.tolerance >= 0:
            raise InputError(f"--tolerance must be 0 or more, not {self.tolerance}")
        if not 0 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must be from 0 to 1, not {self.min_cosine}")


@dataclass(frozen=True)
class Export:
    fixed_because: str | None  # why height and width are not dynamic
    checks: list[str]  # what each comparison found


def export_onnx(subject: Subject, request: Request) -> Export:
    _check_subject(subject)
    fixed_because = "--fixed-size was given" if request.fixed_size else _why_size_is_fixed(subject.module)
    pictures = check.read_pictures(subject, request.int8_pictures)
    request.output.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=request.output.parent).close()  # a folder that cannot be written fails before the work

    content, checks = _checked_in_fp32(subject, request, bool(fixed_because))
    if pictures:
        content = graph.quantise(content)
        found = check.compare(subject, check.runner(content), pictures)
        checks.append(f"in int8, on {len(pictures)} picture(s): {found.likeness}")
        if not found.is_like(request.min_cosine):
            raise InputError(
                f"int8 is too unlike fp32: {found.likeness}, and the least is {request.min_cosine:g}. "
                "No file was written; leave out --int8, or if you can accept that much, lower --min-cosine"
            )
    require_free(request.output)  # minutes may have passed
    with atomic_write(request.output) as file:
        file.write(content)
    return Export(fixed_because, checks)


def _checked_in_fp32(subject: Subject, request: Request, is_fixed: bool) -> tuple[bytes, list[str]]:
    """The file, and what its checks found."""
    shapes = [(1, *subject.size), (3, *subject.size)] if is_fixed else _shapes(subject)
    fullness = check.with_softmax(subject, check.pattern(subject, shapes[0]))[1]
    model = _trace(subject, is_fixed, with_landmarks=not is_fixed or fullness >= 1)
    if not is_fixed and 0 < fullness < 1:  # a size at which it uses them, with room for prefix tokens
        height, width = (math.ceil(side * math.sqrt(1.2 / fullness)) for side in subject.size)
        shapes += [(1, height, width)] * (height * width <= MAX_ADDED_PIXELS)
    always_clusters = any(node.op_type == "ArgMax" for node in model.graph)  # as lisa_landmark's walk does
    content = graph.serialise(model)
    run, checks = check.runner(content), []
    for shape in shapes:
        found = check.compare(subject, run, [check.pattern(subject, shape)])
        if found.difference <= request.tolerance:
            checks.append(f"{found.place}: differs by {found.difference:.1e}")
        elif not (always_clusters or found.fullness >= 1):
            raise InputError(
                f"at {found.place}, onnxruntime differs from PyTorch by {found.difference:.1e}, which is "
                f"over {request.tolerance:g}. No file was written; if you can accept that, raise --tolerance"
            )
        elif found.is_like(request.min_cosine):
            checks.append(f"{found.place}, with landmarks against exact softmax: {found.likeness}")
        else:
            raise InputError(
                f"at {found.place}, landmarks are too unlike exact softmax: {found.likeness}. No file was "
                "written; save the model with a lower tolerance, or lower --min-cosine"
            )
    return content, checks


def require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists. Remove it, or choose another --output")


def _check_subject(subject: Subject) -> None:
    if min(size := subject.size) < (smallest := subject.smallest_side):
        raise InputError(f"this model needs at least {smallest} pixels a side, not {size[0]}x{size[1]}")
    if (weights := sum(tensor.nbytes for tensor in subject.module.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds 2. "
            "Call torch.onnx.export with external_data=True instead"
        )


def _why_size_is_fixed(model: nn.Module) -> str | None:
    if any(isinstance(module, WindowedBlock) for module in model.modules()):
        return "windowed linear Swin cuts its border windows to fit each size"
    reasons = (ask() for module in model.modules() if (ask := getattr(module, "why_one_size", None)))
    return next(filter(None, reasons), None)


def _trace(subject: Subject, is_fixed: bool, with_landmarks: bool) -> onnx_ir.Model:
    size = subject.size if is_fixed else _example_size(subject)
    axes = {0: "batch"} if is_fixed else {0: "batch", 2: "height", 3: "width"}
    inputs = {"images": (torch.zeros(2, subject.channels, *size), axes)}
    collecting: Any = placeholder.collecting() if with_landmarks else nullcontext({})
    try:
        with collecting as cases:
            model = graph.trace(subject.module, inputs, list(subject.outputs))
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        remedy = "Run it in PyTorch" if is_fixed else "Try --fixed-size, with the --img-size that you need"
        raise InputError(f"PyTorch cannot export this model. {remedy}. {cause}") from None
    landmarks.fill_in(model, cases)
    facts = {"format_version": FORMAT_VERSION, "precision": "fp32", **subject.facts}
    facts["architecture"] = public_name(facts["architecture"])  # a run's backbone may be named by its folder
    model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    return model


def _example_size(subject: Subject) -> Size:
    """The exporter takes a count of 1 for a constant, so this has several windows and regions."""
    hosts = (part for part in subject.module.modules() if isinstance(part, Backbone))
    options = next((host.resolved_options() for host in hosts), {})
    cells = 2 * max(options.get("window_size") or 7, options.get("n_win") or 7) + 1
    return cells * subject.stride, (cells + 2) * subject.stride


def _shapes(subject: Subject) -> list[check.Shape]:
    """The recorded size, one that needs padding, and a tiny one."""
    stride = subject.stride
    height, width = 6 * stride + 3, 9 * stride + 1
    if (height, width) == subject.size:
        height, width = width, height
    tiny = max(stride, subject.smallest_side)
    return [(1, *subject.size), (3, height, width), (1, tiny, 2 * tiny)]
