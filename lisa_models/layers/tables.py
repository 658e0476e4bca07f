"""Replacing a position table with one for another grid."""

from torch import nn

from lisa_models.layers.position import resize_table


def resized_parameter(table: nn.Parameter, grid: tuple[int, int]) -> nn.Parameter:
    """An `(H, W, C)` parameter at `grid`, with its dtype and its frozen state."""
    if table.shape[:2] == grid:
        return table
    resized = resize_table(table.detach().float(), grid).to(table.dtype).contiguous()
    return nn.Parameter(resized, requires_grad=table.requires_grad)
