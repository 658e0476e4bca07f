"""Resizing a ViT's position table, whose rows are its prefix tokens and then its grid."""

import torch
from torch import Tensor

from lisa_models.layers.position import remembered, resampled
from lisa_models.ops.capture import is_traced_or_exported, replaced_by


def _recall(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    if tuple(old) == tuple(new):
        return table
    return remembered(table, (old, new, prefix, mode), lambda table: _resize(table, old, new, prefix, mode))


@replaced_by(_recall, when=lambda *_: not is_traced_or_exported())  # which would bake in the shortcut
def resize_flat_table(
    table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str
) -> Tensor:
    """A `(1, prefix + H·W, C)` table at another grid."""
    return _resize(table, old, new, prefix, mode)


def _resize(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    cells = resampled(table[0, prefix:].unflatten(0, old), new, mode)
    return torch.cat([table[:, :prefix], cells.flatten(0, 1).unsqueeze(0).to(table.dtype)], dim=1)
