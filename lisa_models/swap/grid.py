"""Carries the grid from a ViT's patch embedding to its blocks, which are handed only a row of tokens."""

import threading
from typing import Any, NamedTuple

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lisa_models.errors import InputError
from lisa_models.ops.dispatch import requested_backend
from lisa_models.ops.torch_internals import backward_step, is_exported, is_transformed, never_compiled_alone


class Layout(NamedTuple):
    grid: tuple[int, int]
    backend: str  # checkpointing must recompute on the same one, though `use_backend` may have ended
    places: Tensor | None = None  # (batch, H·W): where each patch now is, in a model that shuffles them


class _State:
    def __init__(self) -> None:
        self.layout: Layout | None = None
        self.step: tuple[int, int] | None = None  # of the backward pass, if that is where it was set
        self.is_fresh = False  # whether a picture was embedded since the last one got its positions
        self.mask_is_blank = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = _State()  # what compiled code sets on a `threading.local` itself is lost when it returns

    def __reduce__(self) -> tuple[type, tuple]:
        return _PerThread, ()  # a copy of the model has seen no picture


class GridTracker:
    """Knows the layout of the tokens that this thread is working on.

    That is usually the picture embedded last. But a program may embed several before it runs their blocks,
    and gradient checkpointing runs a block again in the backward pass, perhaps in another thread. So the
    layout is also noted on the memory of the tokens that leave and enter each block.
    """

    def __init__(self) -> None:
        self._thread = _PerThread()
        self._hooks: list[RemovableHandle] = []

    def watch_embedding(self, embedding: nn.Module, patches: nn.Module, shuffles: bool) -> None:
        """`embedding` calls `patches`, which gives `(batch, C, H, W)`."""
        # A patch layer that has lost its hook must not leave the last picture's grid standing.
        self._hooks.append(embedding.register_forward_pre_hook(self._forget))
        for module in patches.modules():  # an adapter's base layer outlives it, when the two are merged
            if module is patches or isinstance(module, nn.Conv2d):
                self._hooks.append(module.register_forward_hook(self._read_grid))
        if shuffles:
            self._hooks.append(embedding.register_forward_hook(self._read_shuffle))
        self._hooks.append(embedding.register_forward_hook(self._leave))

    def watch_tokens(self, entered: list[nn.Module], left: list[nn.Module]) -> None:
        self._hooks += [module.register_forward_pre_hook(self._enter, prepend=True) for module in entered]
        self._hooks += [module.register_forward_hook(self._leave) for module in left]

    def watch_for_a_new_embedding(self, root: Any, in_timm: bool) -> None:
        """One that has taken the place of ours has no hook, so the last picture's grid would stand."""
        if in_timm:  # `forward_features` passes no hook of the root's
            skips_pos_drop = isinstance(root, VisionTransformer) and root.pos_embed is None
            step = root.norm_pre if skips_pos_drop else root.pos_drop
            hook = step.register_forward_pre_hook(self._forget_unless_fresh, prepend=True)
        else:
            hook = root.register_forward_pre_hook(self._forget)
        self._hooks.append(hook)

    def watch_mask(self, root: nn.Module) -> None:
        """Under export, transformers makes a mask that hides nothing where it was given none."""
        self._hooks.append(root.register_forward_pre_hook(self._note_mask, with_kwargs=True))
        self._hooks.append(root.register_forward_hook(self._forget_mask, always_call=True))

    @property
    def mask_is_blank(self) -> bool:
        return is_exported() and self._thread.state.mask_is_blank

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def layout(self) -> Layout:
        step = backward_step()
        if step is not None and step != self._thread.state.step:
            raise InputError(
                "the grid of a block that is being recomputed is lost, because its input was offloaded or "
                "copied; use gradient checkpointing without offloading"
            )
        if self._thread.state.layout is None:
            raise InputError(
                "the grid is unknown, because no picture has passed this model's patch embedding in this "
                "thread. Run the whole model, or in timm call patch_embed before each _pos_embed; if the "
                "patch embedding was replaced, call linearize again"
            )
        return self._thread.state.layout

    def _remember(self, layout: Layout | None) -> None:
        self._thread.state.layout, self._thread.state.step = layout, backward_step()

    def _forget(self, module: nn.Module, inputs: tuple) -> None:
        self._remember(None)

    def _forget_unless_fresh(self, module: nn.Module, inputs: tuple) -> None:
        if not self._thread.state.is_fresh:
            self._remember(None)
        self._thread.state.is_fresh = False

    def _read_grid(self, module: nn.Module, inputs: tuple, patches: Tensor) -> None:
        self._thread.state.is_fresh = True
        self._remember(Layout((patches.shape[2], patches.shape[3]), requested_backend()))

    def _read_shuffle(self, module: nn.Module, inputs: tuple, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        grid, backend, _ = self.layout()
        self._remember(Layout(grid, backend, outputs[2]))

    def _note_mask(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if is_exported():
            self._thread.state.mask_is_blank = len(args) <= 1 and kwargs.get("attention_mask") is None

    def _forget_mask(self, module: nn.Module, inputs: tuple, outputs: Any) -> None:
        if is_exported():
            self._thread.state.mask_is_blank = False

    # A block that is compiled on its own needs these two at each call. One graph of the whole model does not.
    @never_compiled_alone
    def _enter(self, module: nn.Module, inputs: tuple) -> None:
        if not torch.compiler.is_compiling():
            self._note_or_recall(inputs)

    @never_compiled_alone
    def _leave(self, module: nn.Module, inputs: tuple, outputs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note_origin(outputs)

    @torch.compiler.disable
    def _note_or_recall(self, inputs: tuple) -> None:
        if (memory := _memory(inputs)) is None:
            return
        if backward_step() is None:
            if origin := getattr(memory, "_lisa_origin", None):
                self._remember(origin._replace(backend=requested_backend()))
            memory._lisa_layout = self._thread.state.layout
        elif hasattr(memory, "_lisa_layout"):
            self._remember(memory._lisa_layout)

    @torch.compiler.disable
    def _note_origin(self, outputs: Any) -> None:
        if (memory := _memory(outputs)) is not None:
            memory._lisa_origin = self._thread.state.layout


def _memory(tokens: Any) -> Any:
    """Of a tensor, or of the first of several. Those of torch.func have none of their own."""
    if isinstance(tokens, tuple) and tokens:
        tokens = tokens[0]
    return tokens.untyped_storage() if isinstance(tokens, Tensor) and not is_transformed() else None
