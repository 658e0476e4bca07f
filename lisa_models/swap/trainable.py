"""Trainable attentions, which replace a ViT's layers, keep their `qkv` and `proj`, and need the grid."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, HybridEmbed, PatchEmbed, to_2tuple
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.ops.torch_internals import backward_step, is_transformed, never_compiled_alone
from lisa_models.swap import landmarks

_LANDMARK_KEEPS_IT = "; attention='landmark' keeps it"


def plan(vit: Any, attention: str, chosen: list[int], options: dict[str, Any]) -> list[Callable[[], None]]:
    """The changes that give the `chosen` blocks of timm's ViT this attention, and leave the others."""
    changes: list[Callable[[], None]] = []
    for block in (vit.blocks[index] for index in chosen):
        # A block may hold several attentions, or be its own.
        paths = [
            path for path, part in block.named_modules() if hasattr(part, "num_heads") or is_installed(part)
        ]
        for path in paths or [""]:
            current = block.get_submodule(path)
            if (layer := _build(vit, block, current, attention, options)) is not current:
                changes.append(partial(_install, block, path, layer))
    return changes or [lambda: None]


def plan_own(model: Any, attention: str, chosen: list[int], options: dict[str, Any]) -> Callable[[], None]:
    """The same for one of our ViTs, which records its attention, so that a saved folder reopens as it was."""
    every, recorded = set(range(len(model.blocks))), model.resolved_options()
    present = model.factory.options
    held = set() if present["attention"] == "softmax" else every & set(recorded["blocks"] or every)
    layers = {index: block.attn for index, block in enumerate(model.blocks)}
    if attention == "landmark" and not all(getattr(layers[i], "follows_softmax", False) for i in chosen):
        raise InputError(
            f"landmark attention stands in for softmax, and this model's {present['attention']!r} is linear "
            "already; build it with attention='softmax' or 'landmark'"
        )
    for index in chosen:  # or its folder would describe other weights than it holds
        _check_qkv_bias(layers[index], options.get("qkv_bias", True))
    factory = AttentionFactory(attention, options)
    factory.build(
        model.embed_dim, recorded["num_heads"], model.grids()[0], model.num_prefix_tokens, device="meta"
    )
    if attention == "softmax":
        kept = linear = held - set(chosen)
        wanted = present if kept else {"attention": "softmax"}
    else:
        wanted, linear = factory.options, held | set(chosen)
        kept = held if wanted == present else set()
        if held - set(chosen) - kept:
            raise InputError(
                f"one of our ViTs holds one attention beside softmax, and blocks {sorted(held)} have "
                f"{present}; include them in blocks=, or undo them with attention='softmax'"
            )

    def change() -> None:
        model.set_attention(blocks=sorted(linear) if linear and linear != every else None, **wanted)
        for index in kept:
            model.blocks[index].attn = layers[index]  # with all that it has learned

    return change


def _build(vit: Any, block: nn.Module, current: Any, attention: str, options: dict[str, Any]) -> nn.Module:
    """The layer that is to stand for `current`. The model is not changed yet."""
    plain = current.timm_call.plain if is_installed(current) else current
    if lost := _what_is_lost(vit, plain):
        raise InputError(f"attention={attention!r} would lose {lost}")
    if "qkv_bias" in options:
        _check_qkv_bias(current, options["qkv_bias"])
    factory = AttentionFactory(attention, options)
    has_qk_norm = not isinstance(getattr(plain, "q_norm", None), nn.Identity)
    if has_qk_norm:
        factory.set_default("qk_norm", True)
    dim, like = vit.embed_dim, next(block.parameters())
    grid = to_2tuple(vit.patch_embed.grid_size)
    if like.is_meta and hasattr(current.qkv, "_hf_hook"):
        raise InputError(
            f"attention={attention!r} adds weights to an offloaded block; linearize, then offload"
        )
    layer = factory.build(
        dim, plain.num_heads, grid, vit.num_prefix_tokens, device=like.device, dtype=like.dtype
    )
    for name, width in (("qkv", 3 * dim), ("proj", dim)):
        if getattr(getattr(layer, name, None), "out_features", None) != width:
            raise InputError(
                f"attention={attention!r} would lose the model's `{name}`; give the layer "
                f"`{name} = nn.Linear(dim, {'3 * ' * (name == 'qkv')}dim)`"
            )
    if has_qk_norm and not (factory.options.get("qk_norm") and hasattr(layer, "q_norm")):
        raise InputError(f"attention={attention!r} would lose the model's qk_norm{_LANDMARK_KEEPS_IT}")
    if is_installed(current) and current.timm_call.options == factory.options:
        return current  # with all that it has learned
    kept = ("qkv", "proj", "q_norm", "k_norm") if has_qk_norm else ("qkv", "proj")
    layer.timm_call = _TimmCall(plain, kept, factory.options)  # type: ignore[assignment]
    return layer


def _what_is_lost(model: Any, plain: Any) -> str | None:
    if getattr(model, "rope", None) is not None:
        return "the rotary positions; attention='landmark' keeps them"
    if (kind := getattr(plain, "plain_class", type(plain))) is not Attention:
        return f"whatever {kind.__name__} adds to timm's plain Attention{_LANDMARK_KEEPS_IT}"
    if "forward" in vars(plain) and not hasattr(plain, "_old_forward"):  # accelerate's only wraps
        return "the forward that another tool has given the attention; undo that first"
    if not isinstance(model.patch_embed, PatchEmbed | HybridEmbed):
        return f"the order of {type(model.patch_embed).__name__}'s tokens{_LANDMARK_KEEPS_IT}"
    if getattr(model.patch_drop, "prob", 0):
        return "the grid under patch dropout; build the model with patch_drop_rate=0"
    if plain.attn_drop.p:
        return "the attention dropout, having no matrix to drop from; build the model with attn_drop_rate=0"
    if not isinstance(plain.norm, nn.Identity):
        return f"the norm ahead of `proj` (scale_attn_norm){_LANDMARK_KEEPS_IT}"
    if getattr(plain, "gate", None) is not None:
        return f"the gate on the attention's output{_LANDMARK_KEEPS_IT}"
    if plain.num_heads * plain.head_dim != model.embed_dim:
        return f"the heads' own width of {plain.head_dim}{_LANDMARK_KEEPS_IT}"
    return None


def _check_qkv_bias(layer: Any, wanted: bool) -> None:
    if hasattr(layer, "qkv") and wanted != (getattr(layer.qkv, "bias", None) is not None):
        raise InputError(
            f"the model's `qkv` is kept, and it has {'no' if wanted else 'a'} bias; "
            f"use an attention with qkv_bias={not wanted}"
        )


def _install(block: nn.Module, path: str, layer: Any) -> None:
    plain = remove(block.get_submodule(path))
    landmarks.remove(plain)
    _move(layer.timm_call.kept, plain, layer)
    layer.register_forward_pre_hook(layer.timm_call.with_grid, with_kwargs=True)
    layer.register_forward_hook(layer.timm_call.dropped_out)
    block.set_submodule(path, layer)


def remove(layer: Any) -> nn.Module:
    """timm's own module again, with `qkv` and `proj` as they are now."""
    if not is_installed(layer):
        return layer
    _move(layer.timm_call.kept, layer, layer.timm_call.plain)
    return layer.timm_call.plain


def is_installed(module: nn.Module) -> bool:
    return "timm_call" in vars(module)


def _move(names: tuple[str, ...], source: nn.Module, target: nn.Module) -> None:
    target.train(source.training)
    for name in names:
        setattr(target, name, getattr(source, name))
        setattr(source, name, None)


class _TimmCall:
    """Turns timm's `attn(x, attn_mask=…)` into `layer(x, grid)`, and keeps timm's emptied module."""

    tracker: "_GridTracker"

    def __init__(self, plain: Any, kept: tuple[str, ...], options: dict[str, Any]) -> None:
        self.plain, self.kept, self.options = plain, kept, options

    def with_grid(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if len(args) > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
            raise InputError(
                f"attention={self.options['attention']!r} has no matrix to which attn_mask or is_causal "
                "could apply; leave them out"
            )
        return (args[0], self.tracker.grid()), {}

    def dropped_out(self, layer: nn.Module, args: tuple, y: Tensor) -> Tensor:
        rate = self.plain.proj_drop.p
        return F.dropout(y, rate, layer.training) if rate else y


def track_grid(vit: Any) -> None:
    """Hand the grid to the new layers of timm's ViT. If it has none, leave no trace of having done so."""
    if tracker := vars(vit).pop("_grid_tracker", None):
        for hook in tracker.hooks:
            hook.remove()
        vars(vit).pop("no_weight_decay", None)
        landmarks.restore(vit)
    if layers := [module for module in vit.blocks.modules() if is_installed(module)]:
        tracker = vit._grid_tracker = _GridTracker()
        for layer in layers:
            layer.timm_call.tracker = tracker
        for step in (vit.norm_pre, *vit.blocks, *layers):
            tracker.hooks.append(step.register_forward_pre_hook(tracker.enter, prepend=True))
            tracker.hooks.append(step.register_forward_hook(tracker.leave))
        vit.no_weight_decay = partial(_no_weight_decay, vit)
        landmarks.override(vit, "_pos_embed", _embed)


def _no_weight_decay(vit: Any) -> set[str]:
    """timm's optimisers spare the layers' tables from weight decay, as they do in our own hosts."""
    layers = [(path, layer) for path, layer in vit.named_modules() if is_installed(layer)]
    names = (name for path, layer in layers for name, _ in layer.named_parameters(path))
    tables = {name for name in names if not name.endswith((".weight", ".bias"))}
    return type(vit).no_weight_decay(vit) | tables


def _embed(vit: Any, embed: Callable, patches: Tensor) -> Tensor:
    """`patches` is `(batch, H, W, C)` in a model that takes any size."""
    tokens = embed(vit, patches)
    if tracker := getattr(vit, "_grid_tracker", None):
        tracker.remember(patches.shape[1:3] if patches.ndim == 4 else vit.patch_embed.grid_size)
        tracker.leave(vit, (), tokens)
    return tokens


class _Current:
    grid: tuple[int, int] | None = None
    step: tuple[int, int] | None = None  # of the backward pass, if that is where the grid was set


class _PerThread(threading.local):
    def __init__(self) -> None:
        # What compiled code sets on a `threading.local` itself is lost when it returns.
        self.current = _Current()

    def __reduce__(self) -> tuple[type, tuple]:
        return _PerThread, ()  # a copy of the model has seen no picture


class _GridTracker:
    """Knows the grid of the tokens that this thread is working on.

    That is usually the picture embedded last. But a program may embed several before it runs their blocks,
    and gradient checkpointing runs a block again in the backward pass, perhaps in another thread. So the
    grid is also noted on the memory of the tokens that leave and enter each block.
    """

    def __init__(self) -> None:
        self.thread = _PerThread()
        self.hooks: list[Any] = []

    def remember(self, grid: Any) -> None:
        self.thread.current.grid, self.thread.current.step = (grid[0], grid[1]), backward_step()

    def grid(self) -> tuple[int, int]:
        if backward_step() not in (None, self.thread.current.step):
            raise InputError(
                "the grid of a block that is being recomputed is lost, because its input was offloaded or "
                "copied; use gradient checkpointing without offloading"
            )
        if self.thread.current.grid is None:
            raise InputError(
                "the grid is unknown, because this thread has embedded no picture; run the whole model"
            )
        return self.thread.current.grid

    # A block that is compiled on its own needs these two at each call. One graph of the whole model does not.
    @never_compiled_alone
    def enter(self, module: nn.Module, inputs: tuple) -> None:
        if not torch.compiler.is_compiling() and inputs:
            self._recall(inputs[0])

    @never_compiled_alone
    def leave(self, module: nn.Module, inputs: tuple, tokens: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note(tokens, "_lisa_left_with")

    @torch.compiler.disable
    def _recall(self, tokens: Any) -> None:
        is_forward = backward_step() is None
        if grid := getattr(_memory(tokens), "_lisa_left_with" if is_forward else "_lisa_entered_with", None):
            self.remember(grid)
        if is_forward:
            self._note(tokens, "_lisa_entered_with")

    @torch.compiler.disable
    def _note(self, tokens: Any, name: str) -> None:
        if (memory := _memory(tokens)) is not None:
            setattr(memory, name, self.thread.current.grid)


def _memory(tokens: Any) -> Any:
    """The tensors of torch.func have none of their own."""
    return tokens.untyped_storage() if isinstance(tokens, Tensor) and not is_transformed() else None
