"""Landmark attention as one dense matrix, written to be read. Per-head tensors are `(batch, h, n, d)`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.landmark.options import DAMPING, TILE
from lisa_models.ops.precision import widened


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    members: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
) -> Tensor:
    """The result for the grid's queries `q`. `k` and `v` begin with the prefix tokens."""
    exact, through_landmarks = shares(widened(q), widened(k), members, grid, scale, landmarks, window)
    return ((exact + through_landmarks) @ widened(v)).to(v.dtype)


def shares(
    q: Tensor, k: Tensor, members: Tensor, grid: tuple[int, int], scale: float, landmarks: int, window: int
) -> tuple[Tensor, Tensor]:
    """What each query takes from each token directly, and by way of that token's landmark."""
    height, width = grid
    prefix = k.shape[2] - height * width
    near = torch.kron(_near(height, window), _near(width, window)).to(q)  # (query, key)
    near = F.pad(near, (prefix, 0), value=1)
    belongs = F.pad(F.one_hot(members, landmarks).mT.to(q.dtype), (prefix, 0))  # (landmark, key)
    average = belongs / belongs.sum(-1, keepdim=True).clamp_min(1)  # R
    outside = (1 - near) @ belongs.mT  # (query, landmark)
    on_tokens = scale * q @ k.mT + near.log()
    on_landmarks = scale * q @ (average @ k).mT + outside.log()
    exact, left = torch.cat([on_tokens, on_landmarks], -1).softmax(-1).split([k.shape[2], landmarks], -1)
    # To first order, a query prefers those members whose keys differ from the mean in its own direction.
    deviations = F.pad((k - belongs.mT @ average @ k)[:, :, prefix:], (0, 0, prefix, 0))
    preference = scale * (q - q.mean(2, keepdim=True)) @ deviations.mT / (height * width)  # rows sum to 0
    return exact, left @ average + DAMPING * left.sum(-1, keepdim=True) * preference


def _near(side: int, window: int) -> Tensor:
    """Along one axis: whether a key lies in the window of a query's tile, moved inward at the border."""
    place = torch.arange(side)
    first = (place // TILE * TILE - (window - TILE) // 2).clamp(0, max(side - window, 0))[:, None]
    return (first <= place) & (place < first + window)
