"""The way into landmark attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.backends import requested_backend
from lisa_models.ops.landmark import clusters, portable, reference
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.operands import check_grid
from lisa_models.ops.precision import full_precision


def landmark_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, int],
    num_prefix_tokens: int = 0,
    *,
    scale: float | None = None,
    landmarks: int | None = None,
    window: int | None = None,
    exact_below: int | None = None,
) -> Tensor:
    """Nearly softmax attention, at linear cost."""
    options = LandmarkOptions(landmarks, window, exact_below)
    check_grid(q.shape[2], grid, num_prefix_tokens)
    if grid[0] * grid[1] < options.exact_below:
        return F.scaled_dot_product_attention(q, k, v, scale=scale)
    prefix, scale = num_prefix_tokens, q.shape[-1] ** -0.5 if scale is None else scale
    first = F.scaled_dot_product_attention(q[:, :, :prefix], k, v, scale=scale)
    q, k, v = (x.to(first.dtype) for x in (q, k, v))
    backend = reference if requested_backend() == "reference" else portable
    with full_precision(q.device):
        members = clusters.assign(k[:, :, prefix:], grid, options.landmarks)
        y = backend.attend(q[:, :, prefix:], k, v, members, grid, scale, options.landmarks, options.window)
    return torch.cat([first.transpose(1, 2), y.transpose(1, 2)], 1).transpose(1, 2)
