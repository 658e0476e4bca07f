"""Putting one of our trainable layers in the place of timm's `Attention`, with the same `qkv` and `proj`."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from timm.layers import Attention, to_2tuple
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.swap.grid import GridTracker
from lisa_models.swap.towers import Tower


def build(tower: Tower, block: nn.Module, current: Any, attention: str, options: dict[str, Any]) -> nn.Module:
    """The layer that is to stand for `current`. The model is not changed yet."""
    plain = current.timm_call.plain if is_installed(current) else current
    if lost := _what_is_lost(tower.root, plain):
        raise InputError(f"attention={attention!r} would lose {lost}")
    if "qkv_bias" in options:
        check_qkv_bias(current, options["qkv_bias"])
    factory = AttentionFactory(attention, options)
    has_qk_norm = not isinstance(getattr(plain, "q_norm", None), nn.Identity)
    if has_qk_norm:
        factory.set_default("qk_norm", True)
    dim, like = tower.root.embed_dim, next(block.parameters())
    grid = to_2tuple(tower.root.patch_embed.grid_size)
    if like.is_meta and hasattr(current.qkv, "_hf_hook"):
        raise InputError(
            f"attention={attention!r} adds weights to an offloaded block; linearize, then offload"
        )
    layer = factory.build(
        dim, plain.num_heads, grid, tower.num_prefix_tokens, device=like.device, dtype=like.dtype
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


def check_qkv_bias(layer: Any, wanted: bool) -> None:
    if hasattr(layer, "qkv") and wanted != (getattr(layer.qkv, "bias", None) is not None):
        raise InputError(
            f"the model's `qkv` is kept, and it has {'no' if wanted else 'a'} bias; "
            f"use an attention with qkv_bias={not wanted}"
        )


def install(tower: Tower, plain: nn.Module, layer: Any) -> nn.Module:
    call = layer.timm_call
    call.tracker = tower.tracker
    _move(call.kept, plain, layer)
    layer.register_forward_pre_hook(call.with_grid, with_kwargs=True)
    layer.register_forward_hook(call.dropped_out)
    return layer


def remove(layer: Any) -> nn.Module:
    """timm's own module again, with `qkv` and `proj` as they are now."""
    if not is_installed(layer):
        return layer
    _move(layer.timm_call.kept, layer, layer.timm_call.plain)
    return layer.timm_call.plain


def is_installed(module: nn.Module) -> bool:
    return "timm_call" in vars(module)


def exempt_tables(tower: Tower) -> None:
    """Have timm's optimisers spare the layers' tables from weight decay, as they do in our own hosts."""
    if any(map(is_installed, tower.blocks.modules())):
        tower.root.no_weight_decay = partial(_no_weight_decay, tower.root)
    elif getattr(vars(tower.root).get("no_weight_decay"), "func", None) is _no_weight_decay:
        del tower.root.no_weight_decay


def _no_weight_decay(model: Any) -> set[str]:
    names = (
        name
        for path, layer in model.named_modules()
        if is_installed(layer)
        for name, _ in layer.named_parameters(path)
    )
    return type(model).no_weight_decay(model) | {
        name for name in names if not name.endswith((".weight", ".bias"))
    }


def _move(names: tuple[str, ...], source: nn.Module, target: nn.Module) -> None:
    target.train(source.training)
    for name in names:
        setattr(target, name, getattr(source, name))
        setattr(source, name, None)


class _TimmCall:
    """Turns timm's `attn(x, attn_mask=…)` into `layer(x, grid)`, and keeps timm's emptied module."""

    tracker: GridTracker

    def __init__(self, plain: Any, kept: tuple[str, ...], options: dict[str, Any]) -> None:
        self.plain, self.kept, self.options = plain, kept, options

    def with_grid(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if len(args) > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
            raise InputError(
                f"attention={self.options['attention']!r} has no matrix to which attn_mask or is_causal "
                "could apply; leave them out"
            )
        return (args[0], self.tracker.layout().grid), {}

    def dropped_out(self, layer: nn.Module, args: tuple, y: Tensor) -> Tensor:
        rate = self.plain.proj_drop.p
        return F.dropout(y, rate, layer.training) if rate else y


_LANDMARK_KEEPS_IT = "; attention='landmark' keeps it"


def _what_is_lost(model: Any, plain: Any) -> str | None:
    if getattr(model, "rope", None) is not None:
        return "the rotary positions; attention='landmark' keeps them"
    if (kind := getattr(plain, "plain_class", type(plain))) is not Attention:
        return f"whatever {kind.__name__} adds to timm's plain Attention{_LANDMARK_KEEPS_IT}"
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
