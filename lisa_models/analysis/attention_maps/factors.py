"""A layer's factors, arranged by what each token contributes to its rows."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.layers.factors import MAX_HOPS, Factors, LandmarkFactors, Walk
from lisa_models.ops.precision import widened


class Columns(NamedTuple):
    """Each is `(batch, h, n, ·)`, and has no columns where the layer has no such part."""

    left: Tensor
    right: Tensor  # transposed: S = left @ right.mT
    endless: Tensor
    hop_weights: Tensor
    local: Tensor


def take_apart(factors: Factors, prefix: int) -> tuple[Columns, Tensor]:
    """The columns, and sums `(MAX_HOPS + 1, h, d)` of the patches' unit vectors.

    The sums are of Sᵗ v for each t, and last of the layer's mix. They give mean cosines without any pairs.
    """
    left, right, v = widened(factors.left), widened(factors.right), widened(factors.values)
    nothing, one_hop = v[..., :0], v.new_tensor([0, 1]).expand(*v.shape[:3], 2)
    walk = factors.walk or Walk(one_hop, nothing, nothing, 0.0, left @ (right @ v))

    def direction_sum(values: Tensor) -> Tensor:
        return F.normalize(values[:, :, prefix:], dim=-1, eps=1e-30).sum((0, 2))

    sums = []
    for _ in range(MAX_HOPS):
        sums.append(direction_sum(v))
        v = left @ (right @ v)
    columns = Columns(left, right.mT, walk.endless, walk.hop_weights, walk.local)
    return columns, torch.stack([*sums, direction_sum(walk.mixed)])


@torch.no_grad()
def sample_factors(block: Any, prefix: int) -> Factors | LandmarkFactors:
    """Those of a single patch, which tell what does not depend on the picture."""
    weight = block.norm1.weight
    return block.attn.factors(weight.new_zeros(1, prefix + 1, len(weight)), (1, 1))


def local_share(factors: Factors) -> float:
    """α."""
    return 0.0 if factors.walk is None else factors.walk.alpha


def columns_per_token(factors: Factors | LandmarkFactors) -> int:
    """Over all heads."""
    if isinstance(factors, LandmarkFactors):
        parts = (factors.queries, factors.keys, factors.hop_weights, factors.members)
        return sum(part[0, :, 0].numel() for part in parts)
    return sum(part[0, :, 0].numel() for part in take_apart(factors, 0)[0])
