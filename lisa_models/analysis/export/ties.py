"""Letting PyTorch break near-ties as an ONNX file did, so that the two can be compared closely."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lisa_models.ops.dispatch import use_backend

TIE = 1e-4  # scores this close, as a share of the largest, are equal but for rounding


def exposing_choices(path: Path) -> bytes:
    """The file, with the result of every `ArgMax` as a further output."""
    file = onnx.load(path)
    _expose(file.graph)
    return file.SerializeToString()


@contextmanager
def following(choices: list[Tensor]) -> Iterator[None]:
    """`choices` are those further outputs. A branch that was not taken gives empty ones."""
    if not (made := [choice for choice in choices if choice.numel()]):
        yield
        return
    with use_backend("portable"), _SameTies(made):
        yield


def _expose(graph: onnx.GraphProto) -> list[str]:
    """Adds the outputs to `graph`, passing on those of the graphs inside it, and returns their names."""
    names: list[str] = []
    for node in graph.node:
        if node.op_type == "ArgMax":
            names.append(node.output[0])
        inner = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for holder in inner:
            for name in _expose(holder):
                for other in (one for one in inner if one is not holder):  # both branches of an If match
                    _add_empty_output(other, f"{name}.skipped")
                node.output.append(f"{name}.outside")
                names.append(node.output[-1])
    graph.output.extend(map(_integers, names))
    return names


def _add_empty_output(graph: onnx.GraphProto, name: str) -> None:
    nothing = helper.make_tensor(name, onnx.TensorProto.INT64, [0], [])
    graph.node.append(helper.make_node("Constant", [], [name], value=nothing))
    graph.output.append(_integers(name))


def _integers(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None)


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
        candidates = [  # a file may give all heads at once, where PyTorch takes one at a time
            head
            for choice in self.choices
            if choice.shape[-1:] == ours.shape[-1:] and choice.numel() % ours.numel() == 0
            for head in choice.reshape(len(ours), -1, *ours.shape[1:]).unbind(1)
        ]
        theirs = max(candidates, key=lambda choice: int((choice == ours).sum()), default=ours)
        scores = args[0]
        best, taken = (
            scores.gather(-1, at.clamp(max=scores.shape[-1] - 1)[..., None])[..., 0] for at in (ours, theirs)
        )
        return torch.where(best - taken <= TIE * best.abs().max(), theirs, ours)
