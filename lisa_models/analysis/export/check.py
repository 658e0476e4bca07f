"""An ONNX file in onnxruntime, beside its model in PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor

from lisa_models.analysis.bench.meters import median_seconds
from lisa_models.analysis.export.subject import Subject
from lisa_models.analysis.export.ties import exposing_choices, following
from lisa_models.errors import InputError

Shape = tuple[int, int, int]  # batch, height, width


class Comparison(NamedTuple):
    shape: Shape
    difference: float  # the largest, as a share of the largest output where that passes 1

    def __str__(self) -> str:
        return f"{_describe(self.shape)}: differs by {self.difference:.1e}"


@torch.no_grad()
def compare(subject: Subject, path: Path, shapes: Sequence[Shape], tolerance: float) -> list[Comparison]:
    """Raises unless the file agrees with the model at every shape."""
    run, count, comparisons = runner(exposing_choices(path)), len(subject.outputs), []
    for shape in shapes:
        images = _noise(subject, shape)
        results = run(images)
        with following(results[count:]):
            expected = outputs_of(subject, images)
        differences = [_difference(*pair, shape) for pair in zip(results[:count], expected, strict=True)]
        difference = torch.stack(differences).max().item()
        if not difference <= tolerance:  # so that NaN fails too
            raise InputError(
                f"at {_describe(shape)}, onnxruntime differs from PyTorch by {difference:.1e}, which is over "
                f"{tolerance:g}. No file was written; if you can accept that much, raise --tolerance"
            )
        comparisons.append(Comparison(shape, difference))
    return comparisons


@torch.no_grad()
def seconds_per_call(subject: Subject, path: Path) -> dict[str, float]:
    """Each runtime's median for one picture of the recorded size, on PyTorch's number of threads."""
    images = _noise(subject, (1, *subject.size))
    # PyTorch goes first, because onnxruntime's idle threads spin.
    (in_pytorch,) = median_seconds([partial(subject.module, images)], 15, warm_up=3)
    (in_onnxruntime,) = median_seconds([partial(runner(path), images)], 15, warm_up=3)
    return {"onnxruntime": in_onnxruntime, "PyTorch": in_pytorch}


def outputs_of(subject: Subject, images: Tensor) -> tuple[Tensor, ...]:
    result = subject.module(images)
    return (result,) if isinstance(result, Tensor) else result


def _difference(actual: Tensor, expected: Tensor, shape: Shape) -> Tensor:
    if not expected.isfinite().all():
        raise InputError("the model's own output is not finite. Export weights from before it diverged")
    if actual.shape != expected.shape:
        raise InputError(
            f"at {_describe(shape)}, onnxruntime gives the shape {tuple(actual.shape)} and PyTorch "
            f"{tuple(expected.shape)}. No file was written; try newer torch and onnxscript"
        )
    return (actual - expected).abs().max() / expected.abs().max().clamp_min(1)


def runner(file: Path | bytes) -> Callable[[Tensor], list[Tensor]]:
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


def _noise(subject: Subject, shape: Shape) -> Tensor:
    batch, height, width = shape
    return torch.randn(batch, subject.channels, height, width, generator=torch.Generator().manual_seed(0))


def _describe(shape: Shape) -> str:
    return f"batch {shape[0]}, {shape[1]}x{shape[2]}"
