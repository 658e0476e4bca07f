"""Carries the grid from a ViT's patch embedding to its blocks, which are handed only a row of tokens."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lisa_models.errors import InputError
from lisa_models.ops.backends import requested_backend


class Layout(NamedTuple):
    grid: tuple[int, int]
    backend: str  # checkpointing must recompute on the same one, though `use_backend` may have ended
    places: Tensor | None = None  # (batch, H·W): where each patch now is, in a model that shuffles them


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.latest: Layout | None = None
        self.recomputed: tuple[tuple[int, int], Layout | None] | None = None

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

    def attach(
        self, embedding: nn.Module, patches: nn.Module, entrances: list[nn.Module], shuffles: bool
    ) -> None:
        """`embedding` calls `patches`, which gives `(batch, C, H, W)`. A block calls one of `entrances` first."""
        self.detach()
        # A patch layer that has lost its hook must not leave the last picture's grid standing.
        self._hooks.append(embedding.register_forward_pre_hook(self._forget))
        for module in patches.modules():  # an adapter's base layer outlives it, when the two are merged
            if module is patches or isinstance(module, nn.Conv2d):
                self._hooks.append(module.register_forward_hook(self._read_grid))
        if shuffles:
            self._hooks.append(embedding.register_forward_hook(self._read_shuffle))
        for module in entrances:
            self._hooks.append(module.register_forward_pre_hook(self._note_or_recall, prepend=True))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def layout(self) -> Layout:
        step = backward_step()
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
        step = backward_step()
        if step is None:
            self._thread.latest = layout
        else:
            self._thread.recomputed = (step, layout)

    def _forget(self, module: nn.Module, inputs: Any) -> None:
        self._remember(None)

    def _read_grid(self, module: nn.Module, inputs: Any, patches: Tensor) -> None:
        self._remember(Layout((patches.shape[2], patches.shape[3]), requested_backend()))

    def _read_shuffle(self, module: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        grid, backend, _ = self.layout()
        self._remember(Layout(grid, backend, outputs[2]))

    def _note_or_recall(self, module: nn.Module, inputs: tuple) -> None:
        # A compiled graph recomputes without Python, and torch.func's tensors have no memory of their own.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return
        if not inputs or not isinstance(inputs[0], Tensor):
            return
        memory = inputs[0].untyped_storage()
        if backward_step() is None:
            memory._lisa_layout = self._thread.latest
        elif hasattr(memory, "_lisa_layout"):
            self._remember(memory._lisa_layout)


def backward_step() -> tuple[int, int] | None:
    """Which node of which backward pass this thread is running, if any."""
    if torch.compiler.is_compiling():
        return None
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())
