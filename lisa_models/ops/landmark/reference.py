"""One head of landmark attention as a dense matrix, written to be read. `q` is scaled."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.landmark.planning import Plan
from lisa_models.ops.landmark.portable import assign

__all__ = ["assign", "attend_groups", "shares"]


def attend_groups(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    direct, through_landmarks = shares(q, k, plan)
    return (direct + through_landmarks) @ v


def shares(q: Tensor, k: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """What each query takes from each key: directly, and by way of that key's landmark.

    For some queries alone, give `plan` their groups alone.
    """
    direct, through_landmarks = q.new_zeros(len(q), len(k)), q.new_zeros(len(q), len(k))
    belongs = F.one_hot(plan.clusters, plan.level.clusters).T.bool()  # (cluster, key)
    for group in plan.groups.unique():
        rows, centre = plan.groups == group, plan.centres[group]
        scores = k @ centre
        exact = scores.topk(plan.level.exact_keys).indices
        rest = belongs.index_fill(1, exact, False)
        tilted = scores.masked_fill(
            ~rest[rest.any(1)], -math.inf
        )  # a row for each cluster that has keys left
        weights = tilted.softmax(1)
        landmarks = weights @ k
        bias = tilted.logsumexp(1) - landmarks @ centre
        softmax = torch.cat([q[rows] @ k[exact].T, q[rows] @ landmarks.T + bias], 1).softmax(1)
        direct[rows.nonzero(), exact] = softmax[:, : len(exact)]
        through_landmarks[rows] = softmax[:, len(exact) :] @ weights
    return direct, through_landmarks
