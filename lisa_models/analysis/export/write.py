"""A model as an ONNX file, which appears only once it has passed its check."""

import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import nn

from lisa_models.analysis.export import graph, int8, landmarks
from lisa_models.analysis.export.check import Comparison, Shape, compare
from lisa_models.analysis.export.subject import Size, Subject
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.ops.landmark import placeholder
from lisa_models.storage.folder_config import public_name

DRAFTS = ".lisa-draft"  # the ending of an unfinished export's hidden folder
FORMAT_VERSION = 1  # of the metadata
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf's limit is 2³¹, and the graph needs room too
MAX_ADDED_SIDE = 2048  # of a check that nobody asked for
TOLERANCE = 1e-4
MIN_COSINE = 0.98


@dataclass(frozen=True)
class Request:
    output: Path
    tolerance: float = TOLERANCE
    fixed_size: bool = False
    int8_pictures: Sequence[Path] = ()  # with none, the file stays in fp32
    min_cosine: float = MIN_COSINE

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
    comparisons: list[Comparison]  # in fp32
    likeness: int8.Likeness | None


def export_onnx(subject: Subject, request: Request) -> Export:
    _check_subject(subject)
    fixed_because = "--fixed-size was given" if request.fixed_size else _why_size_is_fixed(subject.module)
    pictures = int8.read_pictures(subject, request.int8_pictures)

    likeness = None
    with _draft_of(request.output) as draft:
        limits = _write(subject, bool(fixed_because), draft)
        shapes = [(1, *subject.size), (3, *subject.size)] if fixed_because else _shapes(subject, limits)
        comparisons = compare(subject, draft, shapes, request.tolerance)
        if pictures:
            int8.quantise(draft)
            likeness = int8.compare(subject, draft, pictures, request.min_cosine)
        require_free(request.output)  # minutes may have passed
        draft.replace(request.output)
    return Export(fixed_because, comparisons, likeness)


def require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists. Remove it, or choose another --output")


@contextmanager
def _draft_of(output: Path) -> Iterator[Path]:
    """A hidden file beside `output`. Any draft there whose lock is free is a killed export's, and goes."""
    for other in output.parent.glob(f".*{DRAFTS}"):
        with suppress(OSError), FileLock(other / ".lock", timeout=0):  # `Timeout` is an OSError
            shutil.rmtree(other)
    folder = output.with_name(f".{output.stem}{DRAFTS}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"another process is writing {output}. Stop it, or choose another --output"
        ) from None
    with held:
        try:
            yield folder / "model.onnx"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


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


def _write(subject: Subject, is_fixed: bool, path: Path) -> set[int]:
    """Returns the numbers of patches at which the file turns to landmark attention."""
    size = subject.size if is_fixed else _example_size(subject)
    axes = {0: "batch"} if is_fixed else {0: "batch", 2: "height", 3: "width"}
    inputs = {"images": (torch.zeros(2, subject.channels, *size), axes)}
    cases: dict[placeholder.Case, str] = {}
    try:
        with ExitStack() as stack:
            if not is_fixed:
                cases = stack.enter_context(placeholder.collecting())
            model = graph.trace(subject.module, inputs, list(subject.outputs))
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        remedy = "Run it in PyTorch" if is_fixed else "Try --fixed-size, with the --img-size that you need"
        raise InputError(f"PyTorch cannot export this model. {remedy}. {cause}") from None
    landmarks.fill_in(model, cases)
    facts = {"format_version": FORMAT_VERSION, "precision": "fp32", **subject.facts}
    facts["architecture"] = public_name(facts["architecture"])  # a run's backbone may be named by its folder
    model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    graph.save(model, path)
    return {case.options.exact_below for case in cases}


def _example_size(subject: Subject) -> Size:
    """The exporter takes a count of 1 for a constant, so this has several windows and regions."""
    hosts = (part for part in subject.module.modules() if isinstance(part, Backbone))
    options = next((host.resolved_options() for host in hosts), {})
    cells = 2 * max(options.get("window_size") or 7, options.get("n_win") or 7) + 1
    return cells * subject.stride, (cells + 2) * subject.stride


def _shapes(subject: Subject, limits: Collection[int]) -> list[Shape]:
    """The recorded size, one that needs padding, a tiny one, and one past each of `limits`."""
    stride = subject.stride
    height, width = 6 * stride + 3, 9 * stride + 1
    if (height, width) == subject.size:
        height, width = width, height
    tiny = max(stride, subject.smallest_side)
    shapes = [(1, *subject.size), (3, height, width), (1, tiny, 2 * tiny)]
    for limit in sorted(limits):
        side = math.isqrt(limit) * stride
        if limit > 1 and side <= MAX_ADDED_SIDE:
            shapes.append((2, side + 1, side + 2 * stride + 3))
    return shapes
