"""Which landmark each grid token belongs to: k-means on the keys, begun from cells of the grid."""

import torch
from torch import Tensor

from lisa_models.ops.landmark import layout, portable, steps
from lisa_models.ops.precision import widened


def assign(k: Tensor, grid: tuple[int, int], landmarks: int, backend: str = "portable") -> Tensor:
    """`(batch, h, H·W)`, from the grid's keys. Each picture and head is clustered alone."""
    keys = widened(k.detach())
    members = layout.cells(grid, landmarks, k.device).expand(k.shape[0], k.shape[1], -1)
    unused = sizes(members, landmarks) == 0
    centres = means(keys, members, landmarks, backend)
    origin = centres[:, :, :1]  # any point among the keys: distances from it keep their digits
    for stride in [5, 3, 3]:  # steps on a sample move the centres nearly as well, at a fraction of the cost
        sample = keys[:, :, ::stride]
        members = _nearest(sample, centres, origin, unused, backend)
        moved = means(sample, members, landmarks, backend)
        centres = torch.where(sizes(members, landmarks) > 0, moved, centres)
    return _nearest(keys, centres, origin, unused, backend)


def sizes(members: Tensor, landmarks: int) -> Tensor:
    """`(batch, h, landmarks, 1)`."""
    return portable.sums(torch.ones_like(members, dtype=torch.float32).unsqueeze(-1), members, landmarks)


def means(x: Tensor, members: Tensor, landmarks: int, backend: str = "portable") -> Tensor:
    """R x, in at least fp32. An empty cluster's is zero."""
    return steps.sums(x, members, landmarks, backend) / sizes(members, landmarks).clamp_min(1)


def _nearest(keys: Tensor, centres: Tensor, origin: Tensor, unused: Tensor, backend: str) -> Tensor:
    """−½ ‖key − centre‖² is `key · direction + offset`, and a term that is the same for every centre."""
    directions = centres - origin
    offsets = (-0.5 * (directions * (centres + origin)).sum(-1, keepdim=True)).masked_fill(
        unused, -float("inf")
    )
    return steps.nearest(keys, directions, offsets, backend)
