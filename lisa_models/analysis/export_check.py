"""An ONNX file in onnxruntime, beside its model in PyTorch."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lisa_models.errors import InputError


class Comparison(NamedTuple):
    shape: tuple[int, int, int]  # batch, height, width
    difference: float  # the largest, as a share of the largest output where that passes 1

    def __str__(self) -> str:
        return f"{_describe(self.shape)}: differs by {self.difference:.1e}"


@torch.no_grad()
def compare(
    model: Any, path: Path, shapes: Sequence[tuple[int, int, int]], tolerance: float
) -> list[Comparison]:
    """Raises unless the file agrees with the model at every shape."""
    run, comparisons = _runner(path), []
    for shape in shapes:
        images = _noise(model, shape)
        expected = model(images)
        if not expected.isfinite().all():
            raise InputError("the model's own output is not finite. Export weights from before it diverged")
        actual = run(images)
        if actual.shape != expected.shape:
            raise InputError(
                f"at {_describe(shape)}, onnxruntime gives the shape {tuple(actual.shape)} and PyTorch "
                f"{tuple(expected.shape)}. No file was written; try newer torch and onnxscript"
            )
        difference = ((actual - expected).abs().max() / expected.abs().max().clamp_min(1)).item()
        if not difference <= tolerance:  # so that NaN fails too
            raise InputError(
                f"at {_describe(shape)}, onnxruntime differs from PyTorch by {difference:.1e}, which is over "
                f"{tolerance:g}. No file was written; if you can accept that much, raise --tolerance"
            )
        comparisons.append(Comparison(shape, difference))
    return comparisons


@torch.no_grad()
def seconds_per_call(model: Any, path: Path, shape: tuple[int, int, int]) -> dict[str, float]:
    """Each runtime's median, on PyTorch's number of threads."""
    images = _noise(model, shape)
    # PyTorch goes first, because onnxruntime's idle threads spin.
    in_pytorch = _median_seconds(lambda: model(images))
    run = _runner(path)
    return {"onnxruntime": _median_seconds(lambda: run(images)), "PyTorch": in_pytorch}


def _runner(path: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its failures are raised as well

    def guarded(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise InputError(
                f"onnxruntime cannot run the exported model; try newer onnxruntime and onnxscript. {error}"
            ) from None

    session = guarded(lambda: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))
    return lambda images: torch.from_numpy(guarded(lambda: session.run(None, {"images": images.numpy()}))[0])


def _noise(model: Any, shape: tuple[int, int, int]) -> Tensor:
    batch, height, width = shape
    return torch.randn(batch, model.in_chans, height, width, generator=torch.Generator().manual_seed(0))


def _median_seconds(call: Callable[[], object]) -> float:
    warm_up = 3
    return statistics.median(timeit.repeat(call, number=1, repeat=warm_up + 15)[warm_up:])


def _describe(shape: tuple[int, int, int]) -> str:
    return f"batch {shape[0]}, {shape[1]}x{shape[2]}"
