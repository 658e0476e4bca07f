"""Rows of one layer's attention, each in time and memory that are linear in the tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.layers.factors import MAX_HOPS, Factors, LandmarkFactors, Walk
from lisa_models.ops.landmark import portable
from lisa_models.ops.landmark.planning import attend_head, exact_queries
from lisa_models.ops.landmark.reference import shares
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
    _factors: Columns = field(repr=False)  # without the batch axis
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


@dataclass(frozen=True, eq=False)
class LandmarkMaps(LayerMaps):
    """The local branch is a token's exact keys, and the walk is what it takes through the landmarks."""

    _one_hop: LandmarkFactors = field(repr=False)  # on the CPU

    @property
    def clusters(self) -> Tensor:
        """`(h, H, W)`: each patch's cluster of keys, or −1 in a head that takes exact softmax."""
        none = torch.full_like(self._windows, -1)
        return self.on_grid(torch.stack([plan.clusters if plan else none for plan in self._one_hop.plans]))

    @torch.autocast("cpu", enabled=False)
    def rows(self, token: int, hops: int | None = None) -> Rows:
        hops = self._checked_hops(token, hops)
        if hops and not len(self.hop_weights):
            raise InputError("landmark attention has no hops to show; lisa_landmark has. Leave them out.")
        walked, (direct, through) = super().rows(token, max(hops, 2)), self._branches(token)
        mixed = direct + through
        if walked.walk is not None:
            mixed += self._one_hop.gain[:, None] * (walked.walk - walked.hops[1])
        walk, local = (F.normalize(row, p=1, dim=-1, eps=1e-30) for row in (through, direct))
        return Rows(walked.hops[:hops], walk if through.any() else None, local, mixed)

    @torch.autocast("cpu", enabled=False)
    def exact_row(self, token: int) -> Tensor:
        """`(h, n)`: what softmax attention would give, on this layer's queries and keys."""
        self._checked_hops(token, None)
        queries, keys = self._one_hop.queries[0], self._one_hop.keys[0]
        return torch.einsum("hd,hnd->hn", queries[:, token], keys).softmax(-1)

    def _branches(self, token: int) -> tuple[Tensor, Tensor]:
        """What `token` takes from each token directly, and by way of that token's landmark."""
        direct, alone = self.exact_row(token), slice(token, token + 1)
        through = torch.zeros_like(direct)
        for head, plan in enumerate(self._one_hop.plans):
            q, k = self._one_hop.queries[0, head], self._one_hop.keys[0, head]
            if plan and token not in exact_queries(q, plan):
                direct[head], through[head] = shares(q[alone], k, plan._replace(groups=plan.groups[alone]))
        return direct, through


def check_point(x: float, y: float, size: tuple[int, int]) -> None:
    if not (0 <= x < size[0] and 0 <= y < size[1]):
        raise InputError(
            f"the point {x:g},{y:g} is outside the image. Give X from 0 to {size[0] - 1} "
            f"and Y from 0 to {size[1] - 1}, counted from the top left."
        )


def layer_maps(
    name: str,
    pieces: Iterable[tuple[Tensor, Factors | LandmarkFactors]],
    grid: tuple[int, int],
    prefix: int,
    size: tuple[int, int],
    extent: tuple[float, float],
) -> LayerMaps:
    """From batches `(windows, tokens)` of the tokens that attend to each other, each with its factors."""
    parts, sums, members = [], [], []
    for tokens, factors in pieces:
        columns, direction_sums = take_apart(factors, prefix)
        parts.append([part.transpose(0, 1).flatten(1, 2).cpu() for part in columns])
        sums.append(direction_sums.cpu())
        members += list(tokens)
    order = torch.cat(members).argsort()
    windows = torch.repeat_interleave(torch.tensor([len(tokens) for tokens in members]))[order]
    columns = Columns(*(torch.cat(column, 1)[:, order] for column in zip(*parts, strict=True)))
    # ‖Σᵢ uᵢ‖² is the sum of all cosines, of which each patch's with itself is 1.
    patches, total = grid[0] * grid[1], torch.stack(sums).sum(0).square().sum(-1)
    if not total.isfinite().all():
        raise InputError(f"the attention in {name} is not finite. Check the weights and the input.")
    cosines = (total - patches) / (patches * (patches - 1)) if patches > 1 else torch.ones_like(total)
    similarity, mixed_similarity, alpha = cosines[:-1], cosines[-1], local_share(factors)
    kind = partial(LandmarkMaps, _one_hop=factors) if isinstance(factors, LandmarkFactors) else LayerMaps
    return kind(
        name,
        grid,
        prefix,
        alpha,
        similarity,
        mixed_similarity,
        columns,
        windows,
        _image_size=size,
        _extent=extent,
    )


def take_apart(factors: Factors | LandmarkFactors, prefix: int) -> tuple[Columns, Tensor]:
    """The columns, and sums `(MAX_HOPS + 1, h, d)` of the patches' unit vectors.

    The sums are of Sᵗ v for each t, and last of the layer's mix. They give mean cosines without any pairs.
    """
    v = widened(factors.values)
    nothing = v[..., :0]
    if isinstance(factors, LandmarkFactors):
        left, right = _walk_over_clusters(factors, prefix)
        walk = Walk(factors.hop_weights, nothing, nothing, 0.0, widened(factors.mixed))
    else:
        left, right = widened(factors.left), widened(factors.right)
        one_hop = v.new_tensor([0, 1]).expand(*v.shape[:3], 2)
        walk = factors.walk or Walk(one_hop, nothing, nothing, 0.0, left @ (right @ v))

    def direction_sum(values: Tensor) -> Tensor:
        return F.normalize(values[:, :, prefix:], dim=-1, eps=1e-30).sum((0, 2))

    sums = [direction_sum(v)]
    while len(sums) < MAX_HOPS:
        v = left @ (right @ v) if isinstance(factors, Factors) or left.numel() else _attend(factors, v)
        sums.append(direction_sum(v))
    columns = Columns(left, right.mT, walk.endless, walk.hop_weights, walk.local)
    return columns, torch.stack([*sums, direction_sum(walk.mixed)])


def _walk_over_clusters(factors: LandmarkFactors, prefix: int) -> tuple[Tensor, Tensor]:
    """L and R of `lisa_landmark`. Plain landmark attention's have no columns."""
    if not factors.members.numel():
        return factors.keys[..., :0], factors.keys[..., :0].mT
    belongs = F.pad(F.one_hot(factors.members).mT, (prefix, 0)).to(factors.keys)
    sizes = belongs.sum(-1, keepdim=True)
    right = belongs / sizes.clamp_min(1)
    return (factors.queries @ (right @ factors.keys).mT + sizes.log().mT).softmax(-1), right


def _attend(factors: LandmarkFactors, values: Tensor) -> Tensor:
    """Landmark attention on other values, under the same plans."""
    heads = zip(factors.queries[0], factors.keys[0], values[0], factors.plans, strict=True)
    exact = partial(F.scaled_dot_product_attention, scale=1.0)
    results = [
        attend_head(q, k, v, plan, portable) if plan else exact(*(x[None, None] for x in (q, k, v)))[0, 0]
        for q, k, v, plan in heads
    ]
    return torch.stack(results)[None]


def local_share(factors: Factors | LandmarkFactors) -> float:
    """α. In landmark attention, it is what the mean query of a token's group gives to its exact keys."""
    if isinstance(factors, Factors):
        return 0.0 if factors.walk is None else factors.walk.alpha
    total = float(factors.plans.count(None))
    for k, plan in zip(factors.keys[0], factors.plans, strict=True):
        if plan:
            exact = (plan.centres @ k.T).softmax(1).topk(plan.level.exact_keys).values
            total += exact.sum(1)[plan.groups].mean().item()
    return total / len(factors.plans)
