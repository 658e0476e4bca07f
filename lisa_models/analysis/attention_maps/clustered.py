"""Rows of landmark attention, worked out from one picture's queries, keys and clusters."""

import itertools
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.layers.factors import MAX_HOPS, LandmarkFactors
from lisa_models.ops.landmark.options import DAMPING, TILE
from lisa_models.ops.precision import widened


class Clustered:
    """Tensors are on the CPU, and `(h, n, ·)`."""

    def __init__(self, factors: LandmarkFactors, grid: tuple[int, int]) -> None:
        self.queries, self.keys, self.hop_weights = (
            widened(part[0]).cpu() for part in (factors.queries, factors.keys, factors.hop_weights)
        )
        self.members, self.gain = factors.members[0].cpu(), widened(factors.gain).detach().cpu()
        self.landmarks, self.window, self.grid = factors.landmarks, factors.window, grid
        self.prefix = self.keys.shape[1] - grid[0] * grid[1]
        self.sizes = self._sums(self.keys.new_ones(*self.members.shape, 1), self.members)
        self.mean_keys = self.means(self.keys)

    def means(self, x: Tensor) -> Tensor:
        """R x."""
        return self._sums(x[:, self.prefix :], self.members) / self.sizes.clamp_min(1)

    def spread(self, weights: Tensor) -> Tensor:
        """`weights @ R`: each landmark's weight, shared evenly among its members."""
        return F.pad((weights / self.sizes[..., 0].clamp_min(1)).gather(1, self.members), (self.prefix, 0))

    def left(self, tokens: slice = slice(None)) -> Tensor:
        """Rows of L."""
        return (self.queries[:, tokens] @ self.mean_keys.mT + self.sizes.mT.log()).softmax(-1)

    @cached_property
    def core(self) -> Tensor:
        return self.means(self.left())

    def hops(self, token: int, count: int) -> Tensor:
        """`(count, h, n)`: rows of S⁰, S¹, …"""
        itself = F.one_hot(torch.tensor(token), self.keys.shape[1]).to(self.keys).expand(len(self.keys), -1)
        rows, weights = [itself], self.left(slice(token, token + 1))
        for t in range(1, count):
            weights = weights if t == 1 else weights @ self.core
            rows.append(self.spread(weights[:, 0]))
        return torch.stack(rows)[:count]

    def exact(self, token: int) -> Tensor:
        return torch.einsum("hd,hnd->hn", self.queries[:, token], self.keys).softmax(-1)

    def branches(self, token: int) -> tuple[Tensor, Tensor]:
        """What `token` takes from each token directly, and by way of that token's landmark."""
        direct = torch.zeros_like(self.keys[..., 0])
        if not self.window or token < self.prefix:
            return self.exact(token), direct
        near = self.window_of(*divmod(token - self.prefix, self.grid[1]))
        on_tokens, on_landmarks = self._softmax(self.queries[:, token, None], near)
        direct[:, torch.cat([torch.arange(self.prefix), self.prefix + near])] = on_tokens[:, 0]
        first_order = DAMPING * on_landmarks.sum(-1) * self._preference(token)
        return direct, self.spread(on_landmarks[:, 0]) + first_order

    def window_of(self, row: int, column: int) -> Tensor:
        """The patches that a patch sees exactly."""
        spans = []
        for place, side in zip((row, column), self.grid, strict=True):
            first = max(0, min(place // TILE * TILE - (self.window - TILE) // 2, side - self.window))
            spans.append(torch.arange(first, min(first + self.window, side)))
        return (spans[0][:, None] * self.grid[1] + spans[1]).flatten()

    def mean_direct_share(self) -> float:
        """α, over all patches and heads."""
        if not self.window:
            return 1.0
        image, total = self.queries[:, self.prefix :].unflatten(1, self.grid), 0.0
        for row, column in itertools.product(*(range(0, side, TILE) for side in self.grid)):
            tile = image[:, row : row + TILE, column : column + TILE].flatten(1, 2)
            total += self._softmax(tile, self.window_of(row, column))[0].sum().item()
        return total / self.members.numel()

    def direction_sums(self, v: Tensor, mixed: Tensor) -> Tensor:
        """As `take_apart` gives them."""
        left, sums = self.left(), []
        for t in range(MAX_HOPS + 1):
            values = (mixed if t == MAX_HOPS else v)[:, self.prefix :]
            sums.append(F.normalize(values, dim=-1, eps=1e-30).sum(1))
            v = left @ self.means(v)
        return torch.stack(sums)

    def _preference(self, token: int) -> Tensor:
        """How much more than its landmark's mean each patch's key suits `token`. It sums to zero."""
        query = self.queries[:, token] - self.queries[:, self.prefix :].mean(1)
        scores, of_means = (torch.einsum("hd,hnd->hn", query, keys) for keys in (self.keys, self.mean_keys))
        deviations = scores[:, self.prefix :] - of_means.gather(1, self.members)
        return F.pad(deviations / deviations.shape[1], (self.prefix, 0))

    def _softmax(self, queries: Tensor, near: Tensor) -> list[Tensor]:
        """For one tile's queries: the shares of the prefix tokens and the window, and of the landmarks."""
        keys = torch.cat([self.keys[:, : self.prefix], self.keys[:, self.prefix + near]], 1)
        outside = self.sizes - self._sums(keys.new_ones(len(keys), len(near), 1), self.members[:, near])
        logits = torch.cat([queries @ keys.mT, queries @ self.mean_keys.mT + outside.mT.log()], -1)
        return logits.softmax(-1).split([keys.shape[1], self.landmarks], -1)

    def _sums(self, x: Tensor, members: Tensor) -> Tensor:
        sums = x.new_zeros(len(x), self.landmarks, x.shape[-1])
        return sums.scatter_add_(1, members[..., None].expand_as(x), x)
