"""Landmark attention as a layer with softmax's weights, and the same with LiSA's walk added."""

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.factors import LandmarkFactors
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.ops.dispatch import requested_backend, settled_backend
from lisa_models.ops.landmark import attention
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.precision import in_full_precision, widened

MAX_LANDMARKS = 4096


class LandmarkAttention(SoftmaxAttention):
    """Owns nothing but `qkv` and `proj`, so a softmax model's weights load unchanged."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: tuple[int, int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        tolerance: float | None = None,
        exact_below: int | None = None,
    ) -> None:
        super().__init__(dim, num_heads, grid_size, num_prefix_tokens)
        self.landmark_options = LandmarkOptions(tolerance, exact_below)
        self.options = asdict(self.landmark_options)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:  # type: ignore[override]
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = self._project(x)
        return self.proj(self._propagate(q, k, v, grid).transpose(1, 2).flatten(2))

    def factors(self, x: Tensor, grid: tuple[int, int]) -> LandmarkFactors:
        q, k, v = self._project(x)
        scale = q.shape[-1] ** -0.5
        plans = attention.plans_of(q, k, v, scale, self.landmark_options)
        mixed = self._propagate(q, k, v, grid)
        return LandmarkFactors(q * scale, k, v, mixed, plans, *self._walk(q, k, grid))

    def explain_backend(self, device: torch.device) -> tuple[str, str]:
        least = attention.fewest_keys(device, self.landmark_options)
        backend = attention.backend_for(requested_backend(), device, torch.float32)
        return backend, f"exact softmax below {least:,} tokens"

    def _walk(self, q: Tensor, k: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """Each patch's cluster, β, and each head's gain."""
        return k[:, :, :0, 0].long(), q[..., :0], q.new_zeros(self.num_heads)

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        return self._one_hop(q, k, v)

    def _one_hop(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return attention.attend(q, k, v, None, None, self.landmark_options, settled_backend(self))
        return F.scaled_dot_product_attention(q, k, v)


class LiSALandmarkAttention(LandmarkAttention):
    """Adds `walk_gain · (Σₜ βₜ Sᵗ v − S v)`, where S = L R runs over clusters of keys. It starts at 0."""

    option_names = ("truncation", "landmarks", "tolerance", "exact_below")

    def __init__(
        self, *layout: Any, truncation: int | None = None, landmarks: int | None = None, **others: Any
    ) -> None:
        super().__init__(*layout, **others)
        self.hops = options.whole_number("truncation", truncation, 3, minimum=2)
        self.landmarks = options.whole_number("landmarks", landmarks, 256, minimum=1)
        if self.landmarks > MAX_LANDMARKS:
            raise ValueError(f"landmarks must be at most {MAX_LANDMARKS:,}, got {landmarks}")
        self.options |= {"truncation": self.hops, "landmarks": self.landmarks}
        width = self.dim // self.num_heads
        self.gate = Mlp(2 * width, width, self.hops, act_layer=nn.ReLU)
        self.walk_gain = nn.Parameter(torch.zeros(self.num_heads))

    def _walk(self, q: Tensor, k: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        members = _clusters(k[:, :, self.num_prefix_tokens :], grid, self.landmarks)
        return members, widened(self.gate(torch.cat([q, k], -1))).softmax(-1), self.walk_gain

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        y, (members, beta, gain) = self._one_hop(q, k, v), self._walk(q, k, grid)
        change = _walk_less_one_hop(q, k, v, beta, members, self.landmarks)
        return y + (gain[:, None, None] * change).to(y.dtype)


@in_full_precision
def _walk_less_one_hop(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, members: Tensor, count: int) -> Tensor:
    """Σₜ βₜ Sᵗ v − S v. R takes each cluster's mean, and L is a softmax over the mean keys."""
    q, k, v, prefix = widened(q), widened(k), widened(v), k.shape[2] - members.shape[2]
    centres, sizes = cluster_means(k[:, :, prefix:], members, count)
    left = (q @ centres.mT * q.shape[-1] ** -0.5 + sizes.log().mT).softmax(-1)
    hop, change = v, beta[..., :1] * v
    for t in range(1, beta.shape[-1]):
        hop = left @ cluster_means(hop[:, :, prefix:], members, count)[0]
        change = change + (beta[..., t : t + 1] - float(t == 1)) * hop
    return change


def cluster_means(x: Tensor, members: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """R x, in which an empty cluster's row is zero, and the clusters' sizes."""
    x = F.pad(x, (0, 1), value=1.0)
    sums = x.new_zeros(x.shape[0], x.shape[1], count, x.shape[3]).scatter_add(
        2, members[..., None].expand_as(x), x
    )
    return sums[..., :-1] / sums[..., -1:].clamp_min(1), sums[..., -1:]


@in_full_precision
def _clusters(k: Tensor, grid: tuple[int, int], count: int) -> Tensor:
    """k-means on the grid's keys, begun from its cells. Trained walks depend on this very clustering."""
    keys, (height, width) = widened(k.detach()), grid
    # In tensors, so that a traced model works out cells that are near to square for each size.
    bands = (torch.arange(1, count + 1, device=k.device) ** 2 * width <= count * height).sum()
    bands = bands.clamp(max=height).clamp(min=1)
    across = torch.full_like(bands, count) // bands  # ONNX cannot divide a number by a tensor
    rows, columns = torch.arange(height, device=k.device)[:, None], torch.arange(width, device=k.device)
    members = (
        (rows * bands // height * across + columns * across // width)
        .flatten()
        .expand(k.shape[0], k.shape[1], -1)
    )
    centres, cell_sizes = cluster_means(keys, members, count)
    origin = centres[:, :, :1]  # any point among the keys: distances from it keep their digits
    for stride in [5, 3, 3, 1]:
        sample, directions = keys[:, :, ::stride], centres - origin
        offsets = -0.5 * (directions * (centres + origin)).sum(-1, keepdim=True)
        members = (sample @ directions.mT + offsets.masked_fill(cell_sizes == 0, -float("inf")).mT).argmax(-1)
        moved, sizes = cluster_means(sample, members, count)
        centres = torch.where(sizes > 0, moved, centres)
    return members
