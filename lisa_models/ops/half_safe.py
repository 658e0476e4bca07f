"""The forms that an export takes, because an inference engine may drop the casts to fp32.

Each equals its eager form, but holds nothing that grows with the tokens or with the square of an activation.
Per-head tensors are `(batch, h, n, d)`.
"""

import math

import torch
from torch import Tensor

from lisa_models.ops.operands import Settings

SMALL = 1e-4  # a normal number in fp16. It bounds only divisors that cancel, so it changes no result
FAINTEST_LOGIT = -30.0  # e⁻³⁰ is lost beside 1, in fp32 too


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


def local_attention(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    """Gathers the neighbours, since a slice for each makes a graph that takes minutes to export."""
    neighbours, outside = _neighbours(settings, q.device)
    keys, values = k[:, :, neighbours], v[:, :, neighbours]  # (batch, h, n, window², d)
    # A query's size is put back once the largest logit is gone.
    top, width = q.abs().amax(-1, keepdim=True).clamp_min(1.0), q.shape[-1]
    scores = (keys @ (q / top / width).unsqueeze(-1)).squeeze(-1)
    gaps = torch.maximum(scores - scores.amax(-1, keepdim=True), FAINTEST_LOGIT / top)
    shares = (gaps * top * math.sqrt(width)).masked_fill(outside, FAINTEST_LOGIT).softmax(-1)
    return (shares.unsqueeze(-2) @ values).squeeze(-2)


def geometric_series(core: Tensor, summary: Tensor, beta: float) -> Tensor:
    """(1 − β) Σₜ (β core)ᵗ summary, since ONNX has no solve. Each step doubles the terms."""
    steps = max(1, math.ceil(math.log2(math.log(1e-8) / math.log(beta))))
    total, power = (1 - beta) * summary, beta * core
    for _ in range(steps):
        total, power = total + power @ total, power @ power
    return total


def _neighbours(settings: Settings, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's neighbours `(n, window²)`, and which lie outside the image, where it stands in itself."""
    window, prefix = settings.local_window, settings.num_prefix_tokens
    taps = torch.arange(window**2, device=device)
    rows = torch.arange(settings.height, device=device)[:, None, None]
    columns = torch.arange(settings.width, device=device)[:, None]
    row, column = rows + (taps // window - window // 2), columns + (taps % window - window // 2)
    outside = ((row < 0) | (row >= settings.height)) | ((column < 0) | (column >= settings.width))
    index = torch.where(outside, rows * settings.width + columns, row * settings.width + column)
    index, outside = index.flatten(0, 1), outside.flatten(0, 1)
    if prefix == 0:
        return index, outside
    themselves = torch.arange(prefix, device=device)[:, None].expand(-1, window**2)
    return torch.cat([themselves, index + prefix]), torch.cat([outside.new_zeros(prefix, window**2), outside])


def _top(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True).clamp_min(SMALL)


def _length(scaled: Tensor) -> Tensor:
    """The bound acts only on a row of zeros, as any other has an entry of size 1."""
    return torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp_min(0.5)


def _nonzero(divisor: Tensor) -> Tensor:
    """For a divisor that is zero only with its dividend. An ε that fp16 can hold would bias fp32's result."""
    return torch.where(divisor > 0, divisor, 1.0)
