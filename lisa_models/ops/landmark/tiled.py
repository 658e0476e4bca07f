"""Landmark attention at linear cost, on any backend but the reference. Tensors are `(batch, h, n, d)`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.landmark import clusters, layout, steps
from lisa_models.ops.landmark.options import DAMPING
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
    backend: str = "portable",
    damping: float = DAMPING,  # an argument only because TorchScript cannot read a global
) -> Tensor:
    """The result for the grid's queries `q`. `k` and `v` begin with the prefix tokens."""
    prefix = k.shape[2] - q.shape[2]
    grid_k, grid_v = k[:, :, prefix:], v[:, :, prefix:]
    mean_k, mean_v = [clusters.means(x, members, landmarks, backend) for x in [grid_k, grid_v]]
    sizes = clusters.sizes(members, landmarks).to(mean_k.dtype)

    # Every tile sees the landmarks, and the prefix tokens as clusters of one.
    shared_k = torch.cat([mean_k.to(k.dtype), k[:, :, :prefix]], 2)
    shared_v = torch.cat([mean_v.to(v.dtype), v[:, :, :prefix]], 2)
    bias = F.pad(_counts_outside(members, sizes, grid, window).log(), (0, prefix))
    y, share = steps.softmax(
        [q, grid_k, grid_v, shared_k, shared_v], bias, grid, landmarks, window, scale, backend
    )

    # The first-order term: within a cluster, values vary with keys.
    covariance = (widened(grid_k).mT @ widened(grid_v) - (sizes * mean_k).mT @ mean_v) / q.shape[2]
    slope = (damping * scale * covariance).to(q.dtype)
    shift = q @ slope
    return torch.addcmul(y, share.to(y.dtype).unsqueeze(-1), shift.sub_(shift.mean(2, keepdim=True)))


def _counts_outside(members: Tensor, sizes: Tensor, grid: tuple[int, int], window: int) -> Tensor:
    """`(batch, h, tiles, landmarks)`: how many members of each cluster lie outside each tile's window."""
    keys, inside = layout.windows(grid, window, members.device)
    near = members[:, :, keys]
    return sizes.mT.expand(-1, -1, keys.shape[0], -1).scatter_add(
        3, near, (-inside.to(sizes)).expand_as(near)
    )
