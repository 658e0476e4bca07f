"""Landmark attention's two steps in plain PyTorch, for one head. `q` is scaled."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import is_traced_or_exported, recomputed
from lisa_models.ops.landmark.planning import Plan

QUERY_TILE, KEY_TILE = 64, 32
GROUPS_AT_ONCE = 64  # each group scores every key, so this bounds the memory


def assign(x: Tensor, directions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row with the largest `token · direction + offset`, and each row's sum of `[token, 1]`."""
    members = torch.addmm(offsets, x, directions.T).argmax(1)
    return members, _sums(F.pad(x, (0, 1), value=1.0), members, directions.shape[0])


def attend_groups(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    """One softmax for each query, over its group's exact keys and its group's landmarks."""
    used, groups = plan.groups.unique(return_inverse=True)
    rows, results = [], []
    for first in range(0, len(used), GROUPS_AT_ONCE):
        rows.append((groups // GROUPS_AT_ONCE == first // GROUPS_AT_ONCE).nonzero()[:, 0])
        centres = plan.centres[used[first : first + GROUPS_AT_ONCE]]
        some = plan._replace(groups=groups[rows[-1]] - first, centres=centres)
        results.append(attend_all_groups(q[rows[-1]], k, v, some))
    return torch.cat(results)[torch.cat(rows).argsort()]


@recomputed
def attend_all_groups(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    """`attend_groups` in one piece. Under a trace or an export, no shape depends on the data."""
    width, pairs = k.shape[1], torch.cat([k, v], 1)
    scores = plan.centres @ k.T
    exact = scores.detach().topk(plan.level.exact_keys, sorted=False).indices
    landmarks, bias = _tilted(scores.scatter(1, exact, -math.inf).T, pairs, plan)
    seen, bias = torch.cat([_take(pairs, exact), landmarks], 1), F.pad(bias, (plan.level.exact_keys, 0))

    tokens, owners, places = _tiles(plan.groups, plan.centres.shape[0], QUERY_TILE)
    keys, values = (part.index_select(0, owners) for part in (seen[..., :width], seen[..., width:]))
    logits = _take(F.pad(q, (0, 0, 0, 1)), tokens) @ keys.mT + bias.index_select(0, owners)[:, None]
    return (logits.softmax(-1) @ values).flatten(0, 1).index_select(0, places)


def _tilted(scores: Tensor, pairs: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """For each group and cluster, the mean `[k, v]` under a softmax of `scores`, and the bias b."""
    count, width = plan.level.clusters, plan.centres.shape[1]
    tokens, owners, _ = _tiles(plan.clusters, count, KEY_TILE)
    scores = _take(F.pad(scores, (0, 0, 0, 1), value=-math.inf), tokens)  # (tile, key, group)
    tops = scores.detach().amax(1)
    top = tops.new_full((count, tops.shape[1]), torch.finfo(tops.dtype).min)
    top = top.scatter_reduce(0, owners[:, None].expand(-1, tops.shape[1]), tops, "amax")
    weights = (scores - top.index_select(0, owners)[:, None]).exp()
    total = _sums(weights.sum(1), owners, count)
    is_left = total > 0  # a cluster's keys may all be exact
    total = torch.where(is_left, total, 1.0)
    sums = _sums((weights.mT @ _take(F.pad(pairs, (0, 0, 0, 1)), tokens)).flatten(1), owners, count)
    landmarks = sums.unflatten(1, (-1, pairs.shape[1])) / total[..., None]
    bias = top - (landmarks[..., :width] * plan.centres).sum(-1) + total.log()
    return landmarks.transpose(0, 1), torch.where(is_left, bias, -math.inf).T


def _tiles(labels: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tiles of `size` tokens that share a label: their tokens, their labels, and each token's place.

    One past the last token fills a label's last tile.
    """
    tokens = labels.shape[0]
    sizes = labels.new_zeros(count).scatter_add(0, labels, torch.ones_like(labels))
    padding = (size - sizes % size) % size
    in_order, order = labels.sort()
    places = torch.arange(tokens, device=labels.device) + (padding.cumsum(0) - padding).index_select(
        0, in_order
    )
    tiles = tokens // size + count if is_traced_or_exported() else (tokens + int(padding.sum())) // size
    filled = labels.new_full((tiles * size,), tokens).scatter(0, places, order).view(tiles, size)
    return filled, F.pad(labels, (0, 1)).index_select(0, filled[:, 0]), places.scatter(0, order, places)


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _sums(x: Tensor, labels: Tensor, count: int) -> Tensor:
    """By the call that gives the same sum each time on this device, so that the same choices follow."""
    zeros = x.new_zeros(count, x.shape[1])
    if x.is_cuda:
        return zeros.index_put((labels,), x, accumulate=True)
    # Not `expand_as`, whose length onnxruntime's shape inference cannot match in an export.
    return zeros.scatter_add(0, labels[:, None].expand(-1, x.shape[1]), x)
