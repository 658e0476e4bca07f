"""The forms that an export takes, because an inference engine may drop the casts to fp32.

Each equals its eager form, but holds nothing that grows with the tokens or with the square of an activation.
Per-head tensors are `(batch, h, n, d)`.
"""

import math

import torch
from torch import Tensor

from lisa_models.ops.lisa.operands import EPSILON, Settings, Transition
from lisa_models.ops.precision import widened
from lisa_models.ops.torch_internals import is_exported

SMALL = 1e-4  # a normal number in fp16. It bounds only divisors that cancel, so it changes no result
FAINTEST_LOGIT = -30.0  # e⁻³⁰ is lost beside 1, in fp32 too
TILE = 4  # the side of a square of queries that share one product


def token_root(grid: tuple[int, int], num_prefix_tokens: int, like: Tensor) -> Tensor:
    """1/√n, from the grid's sides: n itself passes fp16's largest number at detection sizes."""
    height, width = (torch.full((1,), side, dtype=like.dtype, device=like.device) for side in grid)
    return height.rsqrt() * (width + num_prefix_tokens / height).rsqrt()


def focus(u: Tensor, power: float) -> Tensor:
    """‖u‖ uᵖ / ‖uᵖ‖, with both lengths taken of rows whose maximum is 1."""
    top = u.amax(-1, keepdim=True)
    scaled = u / _nonzero(top)
    powered = scaled**power
    return powered * (top * (_length(scaled) / _length(powered)))


def unit(x: Tensor) -> Tensor:
    """Rows of length 1, or of zeros."""
    x = widened(x)
    scaled = x / _nonzero(x.abs().amax(-1, keepdim=True))
    return scaled / _length(scaled)


def stochastic_factors(q: Tensor, k: Tensor, root: Tensor, sqrt_epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """L and R / root, where L R = q kᵀ / (n (q · mean(k) + ε)) and `root` is 1/√n.

    R's own entries, near 1/n, are too small for fp16, so the other factor of a sum over tokens takes `root`.
    """
    key_top = _top(k, -2)
    k = k / key_top
    total = (k * root).sum(-2, keepdim=True)  # at most √n
    mean = key_top * (total * root)
    query_top, mean_top = _top(q, -1), _top(mean, -1)
    left = (q / query_top) * (mean / mean_top)
    epsilon = (sqrt_epsilon / query_top) * (sqrt_epsilon / mean_top)
    return left / _nonzero(left.sum(-1, keepdim=True) + epsilon), (k / _nonzero(total)).transpose(-1, -2)


def transition(q: Tensor, k: Tensor, settings: Settings) -> Transition:
    root = token_root((settings.height, settings.width), settings.num_prefix_tokens, q)
    return Transition(*stochastic_factors(q, k, root, math.sqrt(EPSILON) * root), root)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int], prefix: int) -> Tensor:
    root = token_root(grid, prefix, q)
    left, right = stochastic_factors(q, k, root, torch.full_like(root, math.sqrt(EPSILON)))
    return (left @ (right @ (v * root))).to(v.dtype)


def angular_attention(q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int], prefix: int) -> Tensor:
    root = token_root(grid, prefix, widened(v))
    mean = (unit(k) * root).mT @ (v * root)
    return unit(v * root * (0.5 * root) + unit(q) @ mean / math.pi).to(v.dtype)


def averaging_factor(keys: Tensor, grid: tuple[int, int], prefix: int) -> tuple[Tensor, Tensor]:
    root = token_root(grid, prefix, keys)
    return keys.mT * root, root


def takes_local_attention(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> bool:
    return is_exported() and settings.depth == 1 and settings.mask is None


def local_attention(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    """By tiles of queries, each with the keys around it.

    A product for each token is slow to run, and a slice for each neighbour takes minutes to export.
    """
    prefix, width = settings.num_prefix_tokens, q.shape[-1]
    queries, places = _tiles(settings.height, settings.width, q.device)
    keys, signs = _around_tiles(settings, q.device)
    q = _take(q, queries + prefix)
    # A query's size is put back once the largest logit is gone.
    top = q.abs().amax(-1, keepdim=True).clamp_min(1.0)
    scores = (q / top / width) @ _take(k, keys + prefix).mT
    beyond = k.abs().flatten(2).amax(-1) - FAINTEST_LOGIT  # no score comes near it
    scores = torch.minimum(scores, signs.to(q.dtype) * beyond[..., None, None, None])
    # Any lower, and shares would be subnormal numbers, which a CPU takes four times as long over.
    gaps = torch.maximum(scores - scores.amax(-1, keepdim=True), FAINTEST_LOGIT / math.sqrt(width) / top)
    y = (gaps * top * math.sqrt(width)).softmax(-1) @ _take(v, keys + prefix)
    y = y.flatten(2, 3).index_select(2, places)
    return y if prefix == 0 else torch.cat([v[:, :, :prefix], y], dim=2)


def geometric_series(core: Tensor, summary: Tensor, beta: float) -> Tensor:
    """(1 − β) Σₜ (β core)ᵗ summary, since ONNX has no solve. Each step doubles the terms."""
    steps = max(1, math.ceil(math.log2(math.log(1e-8) / math.log(beta))))
    total, power = (1 - beta) * summary, beta * core
    for _ in range(steps):
        total, power = total + power @ total, power @ power
    return total


def _tiles(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens of each tile, with repeats past the border; and each token's place among all those."""
    down, across = (height + TILE - 1) // TILE, (width + TILE - 1) // TILE
    rows, columns = torch.arange(down * TILE, device=device), torch.arange(across * TILE, device=device)
    tokens = rows.clamp(max=height - 1).view(down, 1, TILE, 1) * width
    tokens = tokens + columns.clamp(max=width - 1).view(1, across, 1, TILE)
    rows, columns = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    places = ((rows // TILE * across + columns // TILE) * TILE + rows % TILE) * TILE + columns % TILE
    return tokens.flatten(2).flatten(0, 1), places.flatten()


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """`x[:, :, tokens]`, for `(tiles, count)` tokens. Plain indexing exports with two transposes."""
    return x.index_select(2, tokens.flatten()).unflatten(2, (tokens.shape[0], tokens.shape[1]))


def _around_tiles(settings: Settings, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tile's keys, and `(tiles, queries, keys)`: 1 where a key is the query's neighbour, else −1."""
    height, width, reach = settings.height, settings.width, settings.local_window // 2
    steps = torch.arange(-reach, TILE + reach, device=device)
    near = (steps - torch.arange(TILE, device=device)[:, None]).abs() <= reach
    near = (near[:, None, :, None] & near[:, None]).flatten(2).flatten(0, 1)
    rows, columns = (
        torch.arange((side + TILE - 1) // TILE, device=device)[:, None] * TILE + steps
        for side in (height, width)
    )
    rows, columns = rows[:, None, :, None], columns[:, None]
    inside = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
    keys, inside = (x.flatten(2).flatten(0, 1) for x in ((rows * width + columns) * inside, inside))
    return keys, inside[:, None].float() * (2 * near.float()) - 1


def _top(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True).clamp_min(SMALL)


def _length(scaled: Tensor) -> Tensor:
    """The bound acts only on a row of zeros, as any other has an entry of size 1."""
    return (scaled * scaled).sum(-1, keepdim=True).clamp_min(0.25).sqrt()  # faster than ONNX's ReduceL2


def _nonzero(divisor: Tensor) -> Tensor:
    """For a divisor that is zero only with its dividend. An ε that fp16 can hold would bias fp32's result."""
    return torch.where(divisor > 0, divisor, 1.0)
