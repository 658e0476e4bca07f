"""Linear attention with rotary positions, as MLLA and RALA have it."""

import functools

import torch
from torch import Tensor

from lisa_models.layers.peers.parts import dots, mean_outer_product, read
from lisa_models.ops.capture import is_recorded, replaced_by
from lisa_models.ops.lisa.operands import EPSILON
from lisa_models.ops.precision import widened


def rotary_attention(
    q: Tensor, k: Tensor, v: Tensor, turns: Tensor, local: Tensor, epsilon: float = EPSILON
) -> Tensor:
    """`local` plus linear attention. Only its numerator sees the positions, so the divisor stays positive."""
    normaliser = (dots(q, k.mean(1)) + epsilon).mT.unsqueeze(-1)
    y = read(_rotated(q, turns), mean_outer_product(_rotated(k, turns), v))
    return torch.addcdiv(local, y, normaliser.to(y.dtype)).flatten(2)


def _recalled_turns(x: Tensor, grid: tuple[int, int], prefix: int, count: int, steps: int) -> Tensor:
    return _kept_turns(tuple(grid), prefix, count, steps, x.device, _angle_type(x))


def _is_plain_call(x: Tensor, *_: object) -> bool:
    """A recorded graph must make its own table."""
    if is_recorded() or type(x) is not Tensor:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


@replaced_by(_recalled_turns, when=_is_plain_call)
def axial_turns(x: Tensor, grid: tuple[int, int], prefix: int, count: int, steps: int) -> Tensor:
    """`(n, 2 · count, 2)`: a cosine and a sine for each pair of channels, at `10,000^(−i / steps)` a cell.

    The first `count` pairs turn with the row, and the rest with the column. Prefix tokens do not turn.
    """
    return _turns(grid, prefix, count, steps, x.device, _angle_type(x))


def _angle_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _turns(
    grid: tuple[int, int], prefix: int, count: int, steps: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    frequencies = torch.pow(10_000.0, torch.arange(count, device=device, dtype=dtype) / -steps)
    halves: list[Tensor] = []
    for axis in range(2):
        angles = torch.arange(grid[axis], device=device)[:, None] * frequencies
        along_axis = torch.stack([angles.cos(), angles.sin()], -1)
        halves.append(along_axis.unsqueeze(1 - axis).expand(grid[0], grid[1], -1, -1))
    turns = torch.cat(halves, 2).flatten(0, 1)
    return turns if prefix == 0 else torch.cat([turns[:1].expand(prefix, -1, -1), turns])


# Enough for a pyramid's stages. A table made in inference mode could not serve in training later.
_kept_turns = functools.lru_cache(maxsize=4)(torch.inference_mode(False)(_turns))


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """`turns` covers one head, and then serves them all, or it covers all the channels."""
    pairs = widened(x).flatten(2).unflatten(2, (-1, turns.shape[1], 2))
    return _complex_product(pairs, turns.unsqueeze(1)).reshape(x.shape)


def _product_by_parts(pairs: Tensor, turns: Tensor) -> Tensor:
    """Graphs have no complex numbers."""
    (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1)


@replaced_by(_product_by_parts, when=lambda *_: is_recorded())
def _complex_product(pairs: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
