"""Rows of one layer's attention, each in time and memory that are linear in the tokens."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.layers.factors import MAX_HOPS, Factors, LandmarkFactors, Walk
from lisa_models.ops.precision import widened


@dataclass(frozen=True)
class Rows:
    """The weights that one token gives to all `n`, prefix tokens first. A branch that is off is `None`."""

    hops: Tensor  # (hops, h, n): rows of S⁰, S¹, …
    walk: Tensor | None  # (h, n): Σₜ βₜ Sᵗ
    local: Tensor | None  # (h, n)
    mixed: Tensor  # (h, n): (1 − α) walk + α local


class Columns(NamedTuple):
    """Each is `(batch, h, n, ·)`, and has no columns where the layer has no such part."""

    left: Tensor
    right: Tensor  # transposed: S = left @ right.mT
    endless: Tensor
    hop_weights: Tensor
    local: Tensor


@dataclass(frozen=True, eq=False)
class LayerMaps:
    """One layer's attention on one image. `attention_maps` makes these."""

    name: str
    grid: tuple[int, int]
    num_prefix_tokens: int
    alpha: float
    similarity: Tensor = field(repr=False)  # (12, h): the mean cosine between patches of Sᵗ v
    mixed_similarity: Tensor = field(repr=False)  # (h,): the same for the layer's mix
    _factors: Any = field(repr=False)  # `Columns` without the batch axis, or `Clustered`
    _windows: Tensor = field(repr=False)  # (n,): tokens see each other only where these numbers agree
    _image_size: tuple[int, int] = field(repr=False)  # width and height, as in Pillow
    _extent: tuple[float, float] = field(repr=False)  # the same in patches, where a part of one counts

    @property
    def num_heads(self) -> int:
        return len(self._factors.hop_weights)

    @property
    def hop_weights(self) -> Tensor:
        """β, as `(T, h, n)`. The infinite walk gives its first 12."""
        return self._factors.hop_weights.permute(2, 0, 1)

    def token_at(self, x: float, y: float) -> int:
        """The token under a pixel of the image, counted from its top left corner."""
        check_point(x, y, self._image_size)
        # A strip too narrow to make a patch belongs to the patch beside it.
        row = min(int(y * self._extent[1] / self._image_size[1]), self.grid[0] - 1)
        column = min(int(x * self._extent[0] / self._image_size[0]), self.grid[1] - 1)
        return self.num_prefix_tokens + row * self.grid[1] + column

    def on_grid(self, weights: Tensor) -> Tensor:
        """`(…, n)` as `(…, H, W)`, without the prefix tokens."""
        return weights[..., self.num_prefix_tokens :].unflatten(-1, self.grid)

    @torch.autocast("cpu", enabled=False)
    def rows(self, token: int, hops: int | None = None) -> Rows:
        """What `token` attends to. `hops` counts the powers of S; by default, those with a weight."""
        left, right, endless, hop_weights, _ = self._factors
        (heads, count, _), beta_count = left.shape, hop_weights.shape[-1]
        hops = self._checked_hops(token, hops)
        visible = self._windows == self._windows[token]

        def spread(state: Tensor) -> Tensor:
            return torch.einsum("hr,hnr->hn", state, right) * visible

        powers = [F.one_hot(torch.tensor(token), count).to(left).expand(heads, -1)]
        while len(powers) < max(hops, beta_count):
            powers.append(spread(torch.einsum("hn,hnr->hr", powers[-1], left)))
        stacked, beta = torch.stack(powers), self.hop_weights[:, :, token, None]
        if endless.numel():
            walk = beta[0] * stacked[0] + spread(endless[:, token])
        else:
            walk = (beta * stacked[:beta_count]).sum(0)
        local = self._local_row(token)
        mixed = walk if local is None else torch.lerp(walk, local, self.alpha)
        return Rows(stacked[:hops], walk if beta_count else None, local, mixed)

    def _checked_hops(self, token: int, hops: int | None) -> int:
        count, beta_count = len(self._windows), len(self.hop_weights)
        if not isinstance(token, Integral) or not 0 <= token < count:
            raise InputError(f"token must be from 0 to {count - 1}, got {token!r}; token_at(x, y) gives one")
        if hops is not None and not (isinstance(hops, Integral) and 0 <= hops <= max(MAX_HOPS, beta_count)):
            raise InputError(f"hops must be from 0 to {max(MAX_HOPS, beta_count)}, got {hops!r}")
        return beta_count if hops is None else hops

    @property
    def _reach(self) -> int:
        """How many patches the local branch sees to each side."""
        return math.isqrt(self._factors.local.shape[-1]) // 2

    def _local_row(self, token: int) -> Tensor | None:
        weights = self._factors.local[:, token]
        if not weights.numel():
            return None
        (height, width), prefix, reach = self.grid, self.num_prefix_tokens, self._reach
        if token < prefix:
            return F.one_hot(torch.tensor(token), len(self._windows)).to(weights).repeat(len(weights), 1)
        row, column = divmod(token - prefix, width)
        # Padding places the neighbourhood on the grid, and negative padding cuts it at the borders.
        margins = (column - reach, width - 1 - column - reach, row - reach, height - 1 - row - reach)
        return F.pad(F.pad(weights.unflatten(1, (2 * reach + 1, -1)), margins).flatten(1), (prefix, 0))


class LandmarkMaps(LayerMaps):
    """The local branch is the window with the prefix tokens, and `alpha` is its mean share."""

    @property
    def clusters(self) -> Tensor:
        """`(h, H, W)`: each patch's landmark."""
        return self._factors.members.unflatten(1, self.grid)

    @torch.autocast("cpu", enabled=False)
    def rows(self, token: int, hops: int | None = None) -> Rows:
        hops, beta = self._checked_hops(token, hops), self.hop_weights[:, :, token, None]
        powers = self._factors.hops(token, max(hops, len(beta)))
        direct, through = self._factors.branches(token)
        mixed = direct + through
        if len(beta):
            mixed += self._factors.gain[:, None] * ((beta * powers[: len(beta)]).sum(0) - powers[1])
        walk, local = (row / row.sum(-1, keepdim=True).clamp_min(1e-30) for row in (through, direct))
        return Rows(powers[:hops], walk if through.any() else None, local, mixed)

    @torch.autocast("cpu", enabled=False)
    def exact_row(self, token: int) -> Tensor:
        """`(h, n)`: what softmax attention would give, on this layer's queries and keys."""
        self._checked_hops(token, None)
        return self._factors.exact(token)


def check_point(x: float, y: float, size: tuple[int, int]) -> None:
    if not (0 <= x < size[0] and 0 <= y < size[1]):
        raise InputError(
            f"the point {x:g},{y:g} is outside the image. Give X from 0 to {size[0] - 1} "
            f"and Y from 0 to {size[1] - 1}, counted from the top left."
        )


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
