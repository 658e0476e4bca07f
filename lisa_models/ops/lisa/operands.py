"""What every backend is given besides `qkv`, which is `(batch, n, 3C)`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-6

if TYPE_CHECKING:
    Grid = Sequence[int]
else:
    Grid = list[int]  # TorchScript knows no Sequence, and takes a tuple for a list


class Weights(NamedTuple):
    """A part whose tensors are `None` is off. Without a gate or hop weights there is no global branch."""

    key_pos: Tensor | None = None  # (H, W, C), already resized; with a mask, one for each sample
    key_pos_prefix: Tensor | None = None  # (prefix, C)
    scale: Tensor | None = None  # (C); without it, q and k are features already
    fc1_weight: Tensor | None = None  # (d, 2d)
    fc1_bias: Tensor | None = None
    fc2_weight: Tensor | None = None  # (T, d)
    fc2_bias: Tensor | None = None
    hop_weights: Tensor | None = None  # (batch, h, n, T), in place of the gate
    alpha: Tensor | None = None  # (1); given when there are two branches to mix
    conv_weight: Tensor | None = None  # (d or C, 1, size, size)
    conv_bias: Tensor | None = None
    alpha_logit: Tensor | None = None  # (1), in place of alpha, which is its sigmoid


class Settings(NamedTuple):
    num_heads: int
    height: int  # the rows of all slices together
    width: int
    num_prefix_tokens: int
    local_window: int  # 0 when there is no local branch
    focus_power: float = 1.0
    elu: bool = False
    infinite_beta: float | None = None  # β of the infinite walk, in place of hop weights
    depth: int = 1  # the slices of a grid of three dimensions
    mask: Tensor | None = None  # (batch, n), true for real tokens. The values of the others are zero


def as_plane(grid: Grid) -> tuple[int, int]:
    """Rows and columns: a sequence is one row, and a volume's slices lie one below another."""
    if len(grid) == 1:
        return 1, grid[0]
    return grid[0] if len(grid) == 2 else grid[0] * grid[1], grid[-1]


def check_grid(tokens: int, grid: Grid, num_prefix_tokens: int, dimensions: int = 2) -> None:
    names = ["(length,)", "(height, width)", "(depth, height, width)"][dimensions - 1]
    if not torch.jit.is_scripting():
        _check_whole_numbers(grid, names)
    if len(grid) != dimensions:
        raise ValueError(f"grid must be {names} here, got {grid}")
    cells = 1
    for side in grid:
        cells = cells * side if side > 0 else 0
    if cells == 0 or cells + num_prefix_tokens != tokens:
        sides = "x".join([str(side) for side in grid])
        raise ValueError(
            f"a {sides} grid after {num_prefix_tokens} prefix token(s) does not match the input's "
            f"{tokens} tokens; pass the grid that the tokens came from, as {names}"
        )


def _check_whole_numbers(grid: Grid, names: str) -> None:
    """A side may also be a symbol, a tensor of a trace, or NumPy's."""
    is_sequence = isinstance(grid, (tuple, list)) or getattr(grid, "ndim", 0) == 1
    if not (is_sequence and all(isinstance(side, int) or hasattr(side, "__index__") for side in grid)):
        raise ValueError(f"grid must be {names}, in whole numbers; got {grid!r}")
