"""Cutting a grid into cells, tiles and windows. Tokens and tiles are both counted row by row.

`tile` is an argument only because TorchScript cannot read a global.
"""

import torch
from torch import Tensor

from lisa_models.ops.landmark.options import TILE


def cells(grid: tuple[int, int], count: int, device: torch.device) -> Tensor:
    """Each token's cell, of at most `count` that are as near to square as the grid allows."""
    height, width = grid
    # In tensors, so that a traced model works this out for each size.
    bands = (torch.arange(1, count + 1, device=device) ** 2 * width <= count * height).sum()
    bands = bands.clamp(max=height).clamp(min=1)
    across = torch.full_like(bands, count) // bands  # ONNX cannot divide a number by a tensor
    rows, columns = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    return (rows * bands // height * across + columns * across // width).flatten()


def windows(grid: tuple[int, int], side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`(tiles, side²)` twice: the tokens of each tile's window, and whether each lies inside the grid."""
    height, width = grid
    rows, columns = _spans(height, side, device)[:, None, :, None], _spans(width, side, device)[None, :, None]
    tokens = rows.clamp(max=height - 1) * width + columns.clamp(max=width - 1)
    inside = (rows < height) & (columns < width)
    return tokens.flatten(2).flatten(0, 1), inside.flatten(2).flatten(0, 1)


def tiles(grid: tuple[int, int], device: torch.device, tile: int = TILE) -> tuple[Tensor, Tensor]:
    """The tokens of each tile, with repeats past the border; and each token's place among all those."""
    height, width = grid
    down, across = (height + tile - 1) // tile, (width + tile - 1) // tile
    rows, columns = torch.arange(down * tile, device=device), torch.arange(across * tile, device=device)
    tokens = rows.clamp(max=height - 1).view(down, 1, tile, 1) * width
    tokens = tokens + columns.clamp(max=width - 1).view(1, across, 1, tile)
    rows, columns = rows[:height, None], columns[:width]
    places = ((rows // tile * across + columns // tile) * tile + rows % tile) * tile + columns % tile
    return tokens.flatten(2).flatten(0, 1), places.flatten()


def take(x: Tensor, axis: int, tokens: Tensor) -> Tensor:
    """`x` indexed along `axis` by `(tiles, count)` tokens. Plain indexing exports with two transposes."""
    return x.index_select(axis, tokens.flatten()).unflatten(axis, (tokens.shape[0], tokens.shape[1]))


def _spans(length: int, side: int, device: torch.device, tile: int = TILE) -> Tensor:
    """Along one axis: `side` places around each tile, moved inward at the border."""
    first = torch.arange((length + tile - 1) // tile, device=device) * tile - (side - tile) // 2
    return first.clamp(max=length - side).clamp(min=0)[:, None] + torch.arange(side, device=device)
