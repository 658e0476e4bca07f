"""Resizing a ViT's position table, whose rows are its prefix tokens and then its grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.layers.position import remembered, resize_table
from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.precision import widened


def resize_flat_table(
    table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str
) -> Tensor:
    """A `(1, prefix + H·W, C)` table at another grid."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test
        # An export would bake in the shortcut.
        if not is_traced_or_exported():
            return table if old[0] == new[0] and old[1] == new[1] else _recall(table, old, new, prefix, mode)
    return _resize(table, old, new, prefix, mode)


def _recall(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    return remembered(table, (old, new, prefix, mode), lambda table: _resize(table, old, new, prefix, mode))


def _resize(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    cells = table[0, prefix:].unflatten(0, old)
    if mode == "bilinear":
        cells = resize_table(cells, new)
    else:
        cells = _resize_bicubic(cells, new, mode == "bicubic_antialias")
    return torch.cat([table[:, :prefix], cells.flatten(0, 1).unsqueeze(0).to(table.dtype)], dim=1)


def _resize_bicubic(cells: Tensor, new: tuple[int, int], antialias: bool) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        # As transformers rounds it: twelve blocks can magnify a last bit past 1e-4.
        if cells.is_cpu and not (is_traced_or_exported() or torch.compiler.is_compiling()):
            image = widened(cells)[None].permute(0, 3, 1, 2)
            return F.interpolate(image, new, mode="bicubic", antialias=antialias)[0].permute(1, 2, 0)
    # Matrix products, because a GPU has no deterministic backward pass for bicubic interpolation.
    rows = _bicubic_weights(cells, cells.shape[0], new[0], antialias)
    columns = _bicubic_weights(cells, cells.shape[1], new[1], antialias)
    return torch.einsum("yh,hxc->yxc", rows, torch.einsum("xw,hwc->hxc", columns, cells))


def _bicubic_weights(like: Tensor, old: int, new: int, antialias: bool) -> Tensor:
    """The `(new, old)` matrix that resizes one axis."""
    identity = torch.eye(old, device=like.device)[None, None]
    weights = F.interpolate(
        identity, size=(new, old), mode="bicubic", align_corners=False, antialias=antialias
    )
    return weights[0, 0].to(like.dtype)
