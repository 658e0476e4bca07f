"""Resizing learned position tables."""

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_function
from torch import Tensor, nn

from lisa_models.ops.capture import is_traced_or_exported


@register_notrace_function
def resize_table(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """An `(H, W, C)` table at another grid: bilinear, without aligned corners or antialiasing."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test
        # An export would bake in either shortcut.
        if not is_traced_or_exported():
            if table.shape[0] == grid[0] and table.shape[1] == grid[1]:
                return table
            if table.is_cuda and torch.are_deterministic_algorithms_enabled():
                return _resize_by_products(table, grid)
    image = table.unsqueeze(0).permute(0, 3, 1, 2)
    resized = F.interpolate(image, size=grid, mode="bilinear", align_corners=False)
    return resized.permute(0, 2, 3, 1).squeeze(0)


def resized_parameter(table: nn.Parameter, grid: tuple[int, int]) -> nn.Parameter:
    """An `(H, W, C)` parameter at `grid`, with its dtype and its frozen state."""
    if table.shape[:2] == grid:
        return table
    resized = resize_table(table.detach().float(), grid).to(table.dtype).contiguous()
    return nn.Parameter(resized, requires_grad=table.requires_grad)


def _resize_by_products(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """On a GPU, the deterministic backward pass of `interpolate` is a slow sorted scatter."""

    def interpolation(old: int, new: int) -> Tensor:
        identity = torch.eye(old, device=table.device)[None]
        return F.interpolate(identity, size=new, mode="linear", align_corners=False)[0].T.to(table.dtype)

    rows, columns = interpolation(table.shape[0], grid[0]), interpolation(table.shape[1], grid[1])
    with torch.autocast(table.device.type, enabled=False):
        return (rows @ (columns @ table).flatten(1)).unflatten(1, (grid[1], -1))
