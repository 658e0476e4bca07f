"""Which landmark each grid token belongs to: k-means on the keys, begun from cells of the grid."""

import torch
from torch import Tensor

from lisa_models.ops.landmark import portable
from lisa_models.ops.precision import widened


def cells(grid: tuple[int, int], landmarks: int, device: torch.device) -> Tensor:
    """`(H·W)`: at most `landmarks` cells, as near to square as the grid allows."""
    height, width = grid
    # In tensors, so that an exported graph works this out for each size.
    bands = (torch.arange(1, landmarks + 1, device=device) ** 2 * width <= landmarks * height).sum()
    bands = bands.clamp(max=height).clamp(min=1)
    across = torch.full_like(bands, landmarks) // bands  # ONNX cannot divide a number by a tensor
    rows, columns = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    return (rows * bands // height * across + columns * across // width).flatten()


def assign(k: Tensor, grid: tuple[int, int], landmarks: int) -> Tensor:
    """`(batch, h, H·W)`, from the grid's keys. Each picture and head is clustered alone."""
    keys = widened(k.detach())
    keys = keys - keys.mean(2, keepdim=True)
    members = cells(grid, landmarks, k.device).expand(k.shape[0], k.shape[1], -1)
    for _ in range(2):
        sizes = portable.cluster_sizes(members, landmarks)
        means = portable.cluster_sums(keys, members, landmarks) / sizes.clamp_min(1)
        offsets = (-0.5 * (means * means).sum(-1, keepdim=True)).masked_fill(sizes == 0, -float("inf"))
        members = portable.nearest(keys, means, offsets)
    return members
