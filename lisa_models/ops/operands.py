"""What every backend is given besides `qkv`, which is `(batch, n, 3C)`."""

from typing import NamedTuple

from torch import Tensor

EPSILON = 1e-6


class Weights(NamedTuple):
    """A part whose tensors are `None` is off. Without a gate or hop weights there is no global branch."""

    key_pos: Tensor | None = None  # (H, W, C), already resized to the grid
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
    height: int
    width: int
    num_prefix_tokens: int
    local_window: int  # 0 when there is no local branch
    focus_power: float = 1.0
    elu: bool = False
    infinite_beta: float | None = None  # β of the infinite walk, in place of hop weights


def check_grid(tokens: int, grid: tuple[int, int], num_prefix_tokens: int) -> None:
    height, width = grid
    if height < 1 or width < 1 or height * width + num_prefix_tokens != tokens:
        raise ValueError(
            f"a {height}x{width} grid after {num_prefix_tokens} prefix token(s) does not match the input's "
            f"{tokens} tokens; pass the grid that the tokens came from, as (height, width)"
        )
