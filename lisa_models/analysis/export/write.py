"""A model as an ONNX file, which appears only once it has passed its check in onnxruntime."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import onnx_ir
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.analysis.bench.meters import median_seconds
from lisa_models.analysis.export import graph, landmarks
from lisa_models.analysis.export.subject import Size, Subject
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.ops.landmark import placeholder
from lisa_models.pictures.reading import read_normalised
from lisa_models.runtime.files import atomic_write
from lisa_models.storage.folder_config import public_name

FORMAT_VERSION = 1  # of the metadata
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf's limit is 2³¹, and the graph needs room too
MAX_ADDED_PIXELS = 2048**2  # of a check that nobody asked for
MAX_PICTURES = 16

Shape = tuple[int, int, int]  # batch, height, width
Runner = Callable[[Tensor], list[Tensor]]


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
        _require_free(self.output)
        if not self.tolerance >= 0:
            raise InputError(f"--tolerance must be 0 or more, not {self.tolerance}")
        if not 0 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must be from 0 to 1, not {self.min_cosine}")


class Export(NamedTuple):
    fixed_because: str | None  # why height and width are not dynamic
    checks: list[str]  # what each comparison found


class Comparison(NamedTuple):
    """Of a file's outputs with PyTorch's, where landmark attention is exact softmax."""

    difference: float  # the largest, as a share of the largest output where that passes 1
    cosines: dict[str, float]  # for each output, the mean over all its vectors
    same_class: float | None  # the share of pictures or pixels
    fullness: float  # see `_with_softmax`

    @property
    def likeness(self) -> str:
        parts = [f"{name} has a mean cosine of {cosine:.4f}" for name, cosine in self.cosines.items()]
        if self.same_class is not None:
            parts.append(f"{self.same_class:.1%} get the same class")
        return "; ".join(parts)

    def is_like(self, min_cosine: float) -> bool:
        return all(cosine >= min_cosine for cosine in self.cosines.values())


def export_onnx(subject: Subject, request: Request) -> Export:
    if min(size := subject.size) < (smallest := subject.smallest_side):
        raise InputError(f"this model needs at least {smallest} pixels a side, not {size[0]}x{size[1]}")
    if (weights := sum(tensor.nbytes for tensor in subject.module.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds 2. "
            "Call torch.onnx.export with external_data=True instead"
        )
    fixed_because = "--fixed-size was given" if request.fixed_size else _why_size_is_fixed(subject.module)
    pictures = read_pictures(subject, request.int8_pictures)
    request.output.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=request.output.parent).close()  # a folder that cannot be written fails before the work

    content, checks = _checked_in_fp32(subject, request, bool(fixed_because))
    if pictures:
        content = graph.quantise(content)
        found = _compare(subject, runner(content), pictures)
        checks.append(f"in int8, on {len(pictures)} picture(s): {found.likeness}")
        if not found.is_like(request.min_cosine):
            raise InputError(
                f"int8 is too unlike fp32: {found.likeness}, and the least is {request.min_cosine:g}. "
                "No file was written; leave out --int8, or if you can accept that much, lower --min-cosine"
            )
    _require_free(request.output)  # minutes may have passed
    with atomic_write(request.output) as file:
        file.write(content)
    return Export(fixed_because, checks)


def _checked_in_fp32(subject: Subject, request: Request, is_fixed: bool) -> tuple[bytes, list[str]]:
    """The file, and what its checks found."""
    shapes = [(1, *subject.size), (3, *subject.size)] if is_fixed else _shapes(subject)
    fullness = _with_softmax(subject, _pattern(subject, shapes[0]))[1]
    model = _trace(subject, is_fixed, with_landmarks=not is_fixed or fullness >= 1)
    if not is_fixed and 0 < fullness < 1:  # a size at which it uses them, with room for prefix tokens
        height, width = (math.ceil(side * math.sqrt(1.2 / fullness)) for side in subject.size)
        shapes += [(1, height, width)] * (height * width <= MAX_ADDED_PIXELS)
    always_clusters = any(node.op_type == "ArgMax" for node in model.graph)  # as lisa_landmark's walk does
    content = graph.serialise(model)
    run, checks = runner(content), []
    for shape in shapes:
        place = "batch {}, {}x{}".format(*shape)
        found = _compare(subject, run, [_pattern(subject, shape)])
        if found.difference <= request.tolerance:
            checks.append(f"{place}: differs by {found.difference:.1e}")
        elif not (always_clusters or found.fullness >= 1):
            raise InputError(
                f"at {place}, onnxruntime differs from PyTorch by {found.difference:.1e}, which is "
                f"over {request.tolerance:g}. No file was written; if you can accept that, raise --tolerance"
            )
        elif found.is_like(request.min_cosine):
            checks.append(f"{place}, with landmarks against exact softmax: {found.likeness}")
        else:
            raise InputError(
                f"at {place}, landmarks are too unlike exact softmax: {found.likeness}. No file was "
                "written; save the model with a lower tolerance, or lower --min-cosine"
            )
    return content, checks


def _require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists. Remove it, or choose another --output")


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


def _shapes(subject: Subject) -> list[Shape]:
    """The recorded size, one that needs padding, and a tiny one."""
    stride = subject.stride
    height, width = 6 * stride + 3, 9 * stride + 1
    if (height, width) == subject.size:
        height, width = width, height
    tiny = max(stride, subject.smallest_side)
    return [(1, *subject.size), (3, height, width), (1, tiny, 2 * tiny)]


def _compare(subject: Subject, run: Runner, inputs: Sequence[Tensor]) -> Comparison:
    differences, cosines, same = [], [], []
    for images in inputs:
        wanted, fullness = _with_softmax(subject, images)
        both = list(zip(run(images), wanted, subject.outputs.values(), strict=True))
        differences += [_difference(actual, expected) for actual, expected, _ in both]
        cosines.append([F.cosine_similarity(*compared).mean() for compared in both])
        actual, expected, axis = both[0]
        if "logits" in subject.outputs and expected.shape[axis] > 1:
            same.append((actual.argmax(axis) == expected.argmax(axis)).float().mean().item())
    return Comparison(
        difference=torch.stack(differences).max().item(),
        cosines=dict(zip(subject.outputs, torch.tensor(cosines).mean(0).tolist(), strict=True)),
        same_class=sum(same) / len(same) if same else None,
        fullness=fullness,
    )


@torch.no_grad()
def _with_softmax(subject: Subject, images: Tensor) -> tuple[tuple[Tensor, ...], float]:
    """The outputs, and the most tokens in any layer as a share of those from which a file uses landmarks."""
    with placeholder.collecting() as cases:
        outputs = outputs_of(subject, images)
    return outputs, max((tokens / landmarks.limit(case) for case, tokens in cases.items()), default=0)


def _difference(actual: Tensor, expected: Tensor) -> Tensor:
    if not expected.isfinite().all():
        raise InputError("the model's own output is not finite. Export weights from before it diverged")
    if actual.shape != expected.shape:
        raise InputError(
            f"onnxruntime gives the shape {tuple(actual.shape)} and PyTorch {tuple(expected.shape)}. "
            "No file was written; try newer torch and onnxscript"
        )
    return (actual - expected).abs().max() / expected.abs().max().clamp_min(1)


@torch.no_grad()
def seconds_per_call(subject: Subject, path: Path) -> dict[str, float]:
    """Each runtime's median for one picture of the recorded size, on PyTorch's number of threads."""
    images = _pattern(subject, (1, *subject.size))
    # PyTorch goes first, because onnxruntime's idle threads spin.
    (in_pytorch,) = median_seconds([partial(subject.module, images)], 15, warm_up=3)
    (in_onnxruntime,) = median_seconds([partial(runner(path), images)], 15, warm_up=3)
    return {"onnxruntime": in_onnxruntime, "PyTorch": in_pytorch}


def outputs_of(subject: Subject, images: Tensor) -> tuple[Tensor, ...]:
    result = subject.module(images)
    return (result,) if isinstance(result, Tensor) else result


def runner(file: Path | bytes) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its failures are raised as well

    def guarded(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise InputError(
                "onnxruntime cannot run the exported model. If the model's own code fixes its size, give "
                f"--fixed-size; or try newer onnxruntime and onnxscript. {error}"
            ) from None

    session = guarded(lambda: onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]))
    return lambda images: [
        torch.from_numpy(output) for output in guarded(lambda: session.run(None, {"images": images.numpy()}))
    ]


def _pattern(subject: Subject, shape: Shape) -> Tensor:
    """Noise at four scales, as in a photograph. Plain noise would give landmarks nothing to cluster."""
    (batch, height, width), generator = shape, torch.Generator().manual_seed(0)
    scales = [
        torch.randn(batch, subject.channels, height // step + 1, width // step + 1, generator=generator)
        for step in (1, 8, 32, 128)
    ]
    return torch.stack([F.interpolate(noise, (height, width), mode="bilinear") for noise in scales]).sum(0)


def read_pictures(subject: Subject, paths: Sequence[Path]) -> list[Tensor]:
    """Some from all through the list, each cut to the recorded size and normalised."""
    if paths and subject.channels not in (1, 3):
        raise InputError(f"--int8 is checked on pictures, which do not have {subject.channels} channels")
    settings, is_bgr = subject.facts["preprocessing"], subject.facts.get("channel_order") == "BGR"
    chosen = np.linspace(0, len(paths) - 1, min(len(paths), MAX_PICTURES)).round().astype(int)
    return [read_normalised(paths[index], subject.size, settings, is_bgr) for index in chosen]
