"""An ONNX file in onnxruntime, beside its model in PyTorch."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lisa_models.errors import InputError
from lisa_models.ops.backends import use_backend

TIE = 1e-4  # scores this close, as a share of the largest, are equal but for rounding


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
    run, comparisons = _runner(_exposing_choices(path)), []
    for shape in shapes:
        images = _noise(model, shape)
        actual, *choices = run(images)
        expected = _with_the_same_ties(model, images, choices) if choices else model(images)
        if not expected.isfinite().all():
            raise InputError("the model's own output is not finite. Export weights from before it diverged")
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


class _SameTies(TorchFunctionMode):
    """Where rounding could decide an `argmax`, it falls as it did in the file.

    One token in another cluster changes later layers' clusters, and the output by far more than rounding.
    """

    def __init__(self, choices: list[Tensor]) -> None:
        super().__init__()
        self.choices = choices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = function(*args, **(kwargs or {}))
        if function not in (torch.argmax, Tensor.argmax) or not ours.ndim or args[0].shape[:-1] != ours.shape:
            return ours
        candidates = [  # a file may hold all heads in its batch, where PyTorch takes one at a time
            head
            for choice in self.choices
            if choice.ndim and choice.shape[1:] == ours.shape[1:] and len(choice) % len(ours) == 0
            for head in choice.unflatten(0, (len(ours), -1)).unbind(1)
        ]
        theirs = max(candidates, key=lambda choice: int((choice == ours).sum()), default=ours)
        scores = args[0]
        best, taken = (
            scores.gather(-1, at.clamp(max=scores.shape[-1] - 1)[..., None])[..., 0] for at in (ours, theirs)
        )
        return torch.where(best - taken <= TIE * best.abs().max(), theirs, ours)


def _with_the_same_ties(model: Any, images: Tensor, choices: list[Tensor]) -> Tensor:
    with use_backend("portable"), _SameTies(choices):
        return model(images)


def _exposing_choices(path: Path) -> bytes:
    """The file, with the result of every `ArgMax` as a further output."""
    import onnx

    file = onnx.load(path)
    choices = [node.output[0] for node in file.graph.node if node.op_type == "ArgMax"]
    file.graph.output.extend(onnx.ValueInfoProto(name=name) for name in choices)
    return file.SerializeToString()


def _runner(file: Path | bytes) -> Callable[[Tensor], list[Tensor]]:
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

    session = guarded(lambda: onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]))
    return lambda images: [
        torch.from_numpy(output) for output in guarded(lambda: session.run(None, {"images": images.numpy()}))
    ]


def _noise(model: Any, shape: tuple[int, int, int]) -> Tensor:
    batch, height, width = shape
    return torch.randn(batch, model.in_chans, height, width, generator=torch.Generator().manual_seed(0))


def _median_seconds(call: Callable[[], object]) -> float:
    warm_up = 3
    return statistics.median(timeit.repeat(call, number=1, repeat=warm_up + 15)[warm_up:])


def _describe(shape: tuple[int, int, int]) -> str:
    return f"batch {shape[0]}, {shape[1]}x{shape[2]}"
