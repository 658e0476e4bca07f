"""Carries the grid from a ViT's patch embedding to its blocks, which are handed only a row of tokens."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lisa_models.errors import InputError


class Layout(NamedTuple):
    grid: tuple[int, int]
    places: Tensor | None = None  # (batch, H·W): where each patch now is, in a model that shuffles them


class _PerThread(threading.local):
    latest: Layout | None = None
    recomputed: tuple[tuple[int, int], Layout | None] | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return _PerThread, ()  # a copy of the model has seen no picture


class GridTracker:
    """Knows the layout of the picture that this thread embedded last.

    Gradient checkpointing runs a block again during the backward pass, perhaps in another thread and after
    other pictures. So the layout is also noted on the memory of each block's input, which is kept for that.
    """

    def __init__(self) -> None:
        self._thread = _PerThread()
        self._hooks: list[RemovableHandle] = []

    def attach(self, patches: nn.Module, entrances: Iterable[nn.Module], shuffler: nn.Module | None) -> None:
        """`patches` gives a map `(batch, C, H, W)`, and a block's input goes first to one of `entrances`."""
        self.detach()
        self._hooks = [
            module.register_forward_pre_hook(self._note_or_recall, prepend=True) for module in entrances
        ]
        self._hooks.append(patches.register_forward_hook(self._read_grid))
        if shuffler is not None:
            self._hooks.append(shuffler.register_forward_hook(self._read_shuffle))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def layout(self) -> Layout:
        step = _backward_step()
        if step is None:
            layout = self._thread.latest
        elif self._thread.recomputed is not None and self._thread.recomputed[0] == step:
            layout = self._thread.recomputed[1]
        else:
            raise InputError(
                "the grid of a block that is being recomputed is lost, because its input was offloaded or "
                "copied; use gradient checkpointing without offloading"
            )
        if layout is None:
            raise InputError(
                "the grid is unknown, because no picture has passed this model's patch embedding in this "
                "thread. Run the whole model; if its patch embedding was replaced, call linearize again"
            )
        return layout

    def _remember(self, layout: Layout | None) -> None:
        step = _backward_step()
        if step is None:
            self._thread.latest = layout
        else:
            self._thread.recomputed = (step, layout)

    def _read_grid(self, module: nn.Module, inputs: Any, patches: Tensor) -> None:
        self._remember(Layout((patches.shape[2], patches.shape[3])))

    def _read_shuffle(self, module: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        self._remember(Layout(self.layout().grid, outputs[2]))

    def _note_or_recall(self, module: nn.Module, inputs: tuple) -> None:
        # A compiled graph recomputes without Python, and torch.func's tensors have no memory of their own.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return
        if not inputs or not isinstance(inputs[0], Tensor):
            return
        memory = inputs[0].untyped_storage()
        if _backward_step() is None:
            memory._lisa_layout = self._thread.latest
        elif hasattr(memory, "_lisa_layout"):
            self._remember(memory._lisa_layout)


def _backward_step() -> tuple[int, int] | None:
    """Which node of which backward pass this thread is running, if any."""
    if torch.compiler.is_compiling():
        return None
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())
