"""What every backend is given besides `qkv`, which is `(batch, n, 3C)`, and the checks that kernels trust."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lisa_models.ops.precision import widened

EPSILON = 1e-6
REMEMBERED_CALLS = 1024  # checking takes as long as launching a kernel, and most calls repeat
_checked: dict[tuple, "Sizes"] = {}

if TYPE_CHECKING:
    Grid = Sequence[int]
else:
    Grid = list[int]  # TorchScript knows no Sequence, and takes a tuple for a list


class Weights(NamedTuple):
    """A part whose tensors are `None` is off."""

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


class Transition(NamedTuple):
    """The transition matrix S = L R, as its factors."""

    left: Tensor  # (batch, h, n, rank)
    right: Tensor  # (batch, h, rank, n)
    root: Tensor | None = None  # 1/√n, where `right` is R / root, since fp16 cannot hold entries near 1/n


def has_walk(weights: Weights, settings: Settings) -> bool:
    is_finite_walk = weights.fc1_weight is not None or weights.hop_weights is not None
    return is_finite_walk or settings.infinite_beta is not None


def alpha_of(weights: Weights) -> Tensor | None:
    """α, or `None` where there is only one branch."""
    logit = weights.alpha_logit
    return weights.alpha if logit is None else widened(logit).sigmoid()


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


class Sizes(NamedTuple):
    """A size of 0 turns its part off."""

    batch: int
    heads: int
    head_width: int
    height: int
    width: int
    prefix: int
    hops: int
    window: int
    conv_size: int
    conv_filters: int
    power: int

    @property
    def tokens(self) -> int:
        return self.prefix + self.height * self.width

    @property
    def channels(self) -> int:
        return self.heads * self.head_width

    @property
    def readouts(self) -> int:
        """The hops that read a summary: all but S⁰."""
        return max(self.hops - 1, 0)

    @property
    def has_core(self) -> bool:
        return self.hops > 2


def read_sizes(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    """`layout` is heads, height, width, prefix tokens, local window and focusing power. Checks nothing."""
    heads, height, width, prefix, window, power = layout
    batch, _, triple = qkv.shape
    d, hops, conv_size, filters = triple // (3 * heads), 0, 0, 0
    if weights.fc2_weight is not None:
        hops = max(weights.fc2_weight.shape[0], 1)
    elif weights.hop_weights is not None:
        hops = max(weights.hop_weights.shape[-1], 1)
    if weights.conv_weight is not None:
        shape = weights.conv_weight.shape
        filters, conv_size = d if shape[0] == d else heads * d, shape[-1] // 2 * 2 + 1
    return Sizes(batch, heads, d, height, width, prefix, hops, window, conv_size, filters, power)


def weight_shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Weights`, were it there."""
    d, channels, hops = sizes.head_width, sizes.channels, sizes.hops
    return {
        "key_pos": (sizes.height, sizes.width, channels),
        "key_pos_prefix": (sizes.prefix, channels),
        "scale": (channels,),
        "fc1_weight": (d, 2 * d),
        "fc1_bias": (d,),
        "fc2_weight": (hops, d),
        "fc2_bias": (hops,),
        "hop_weights": (sizes.batch, sizes.heads, sizes.tokens, hops),
        "alpha": (1,),
        "conv_weight": (sizes.conv_filters, 1, sizes.conv_size, sizes.conv_size),
        "conv_bias": (sizes.conv_filters,),
        "alpha_logit": (1,),
    }


def checked_sizes(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    """`read_sizes`, once every tensor is known to fit them."""
    if type(qkv) is not Tensor:  # a fake tensor's sizes may be symbols, which have no hash
        return _check(qkv, weights, layout)
    call = (*layout, *[None if x is None else (x.shape, x.dtype, x.device) for x in (qkv, *weights)])
    sizes = _checked.get(call)
    if sizes is None:
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        sizes = _checked[call] = _check(qkv, weights, layout)
    return sizes


def _check(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    heads, height, width, prefix, window, power = layout
    if qkv.ndim != 3 or heads < 1 or qkv.shape[2] == 0 or qkv.shape[2] % (3 * heads):
        raise ValueError(f"qkv must be (batch, tokens, 3 × {heads} heads × width), got {tuple(qkv.shape)}")
    if prefix < 0 or power < 1 or window < 0 or (window and window % 2 == 0):
        raise ValueError(
            f"need prefix ≥ 0, power ≥ 1 and a window that is odd or 0; got {prefix}, {power}, {window}"
        )
    check_grid(qkv.shape[1], (height, width), prefix)
    check_tensor("qkv", qkv, qkv.shape, qkv)
    sizes = read_sizes(qkv, weights, layout)
    gated, mixed = weights.fc2_weight is not None, bool(sizes.hops and window)
    needed = {
        "key_pos_prefix": weights.key_pos is not None and prefix > 0,
        **dict.fromkeys(("fc1_weight", "fc1_bias", "fc2_bias"), gated),
        "hop_weights": weights.hop_weights is not None and not gated,
        "alpha": mixed and weights.alpha_logit is None,
        "conv_bias": weights.conv_weight is not None,
        "alpha_logit": mixed and weights.alpha_logit is not None,
    }
    for (name, shape), weight in zip(weight_shapes(sizes).items(), weights, strict=True):
        if needed.get(name, weight is not None):
            check_tensor(name, weight, shape, qkv)
        elif weight is not None:
            raise ValueError(f"{name} must be None in this call")
    return sizes


def check_tensor(name: str, tensor: Tensor | None, shape: tuple[int, ...], beside: Tensor) -> None:
    if tensor is None or tensor.shape != shape:
        found = None if tensor is None else tuple(tensor.shape)
        raise ValueError(f"{name} must be {shape} in this call, got {found}")
    if not tensor.is_floating_point() or tensor.device != beside.device:
        raise ValueError(f"{name} must hold floats on {beside.device}, got {tensor.dtype} on {tensor.device}")
