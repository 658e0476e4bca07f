"""Landmark attention's choices for one picture: each head's level, groups and clusters, and their check.

A head's tensors are `(tokens, width)`, in at least fp32, and `q` is scaled. Nothing here is random, so a
second call chooses the same again.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

PROBES = 32  # the queries on which a head's error is measured
LEADING, OUTLYING = 16, 32  # exact queries: any class and register tokens, and those far from their group
KMEANS = 0.93  # the arithmetic of a whole k-means, for one token and centre, in exact keys
WORTHWHILE = 0.7  # a level that needs more of softmax's arithmetic than this saves no time
FALL = 0.65  # an error seldom falls further in one level, so levels that would need more are passed over


class Level(NamedTuple):
    groups: int
    exact_keys: int
    clusters: int

    @staticmethod
    def first(keys: int) -> "Level":
        """Heads that attend nearby need smaller groups on a larger picture."""
        groups = max(64, 16 * round(0.08 * keys**0.5))
        return Level(groups, 2 * groups, groups // 2)

    def next(self) -> "Level":
        """Twice the exact keys, which needs no new clustering; and then twice the groups and clusters."""
        if self.exact_keys < 4 * self.groups:
            return self._replace(exact_keys=2 * self.exact_keys)
        return self._replace(groups=2 * self.groups, clusters=2 * self.clusters)

    def clustering_work(self, queries: int, keys: int) -> float:
        """Work is counted in pairs of a query and an exact key, of which softmax has `queries * keys`."""
        return KMEANS * (self.groups * queries + self.clusters * keys)

    def attending_work(self, queries: int, keys: int) -> float:
        return 1.5 * min(self.groups, queries) * keys + queries * (self.exact_keys + self.clusters)

    def work(self, queries: int, keys: int) -> float:
        exact_rows = (PROBES + LEADING + OUTLYING) * keys
        return self.clustering_work(queries, keys) + self.attending_work(queries, keys) + exact_rows

    def pays(self, queries: int, keys: int) -> bool:
        return self.work(queries, keys) < WORTHWHILE * queries * keys


class Plan(NamedTuple):
    level: Level
    groups: Tensor  # of each query
    centres: Tensor  # each group's mean query
    clusters: Tensor  # of each key


class Choice(NamedTuple):
    plan: Plan | None  # none for exact softmax
    error: float
    work: float  # in exact keys for each query, with the levels that failed


class Steps(Protocol):
    """What a backend provides. `portable.py` describes both."""

    def assign(self, x: Tensor, directions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]: ...

    def attend_groups(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor: ...


@torch.no_grad()
def plan_heads(q: Tensor, k: Tensor, v: Tensor, tolerance: float, steps: Steps) -> list[Choice]:
    """For each head of `(h, tokens, width)`, the first level whose error is within the tolerance."""
    probes, (wanted, spread) = probes_of(q), probe(q, k, v)

    def choose(q: Tensor, k: Tensor, v: Tensor, wanted: Tensor) -> Choice:
        queries, keys = len(q), len(k)
        level, plan, work, least_error = Level.first(keys), None, float(PROBES * keys), 0.0
        while level.pays(queries, keys):
            if least_error <= tolerance:
                if plan is None or plan.level.groups != level.groups:
                    plan = plan_at(level, q, k, steps)
                    work += level.clustering_work(queries, keys)
                plan = plan._replace(level=level)
                got = steps.attend_groups(q[probes], k, v, plan._replace(groups=plan.groups[probes]))
                least_error = error = ((got - wanted).norm() / spread).item()
                work += level.attending_work(PROBES, keys)
                if error <= tolerance:
                    work += level.attending_work(queries, keys) + (LEADING + OUTLYING) * keys
                    return Choice(plan, error, work / queries)
            level, least_error = level.next(), FALL * least_error
        return Choice(None, 0.0, work / queries + keys)

    return [choose(_finite(q[head]), k[head], v[head], wanted[head]) for head in range(len(q))]


def probes_of(q: Tensor) -> Tensor:
    """Other tokens than those from which k-means starts, which fit their groups better than most."""
    return _scattered(PROBES, q.shape[-2], q.device, first=0.13)


def probe(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The probes' exact results in the heads `(…, h, tokens, width)`, and each picture's unit of error."""
    wanted = exact_softmax(_finite(q.index_select(-2, probes_of(q))), k, v)
    # Measured against how much the results differ among queries, since what they share is easy to get right.
    spread = (wanted - wanted.mean(-2, keepdim=True)).square().sum((-2, -1)).mean(-1).sqrt()
    size = wanted.square().sum((-2, -1)).mean(-1).sqrt()
    return wanted, spread + 1e-4 * size + 1e-30  # where they do not differ


def plan_at(level: Level, q: Tensor, k: Tensor, steps: Steps) -> Plan:
    groups, centres = kmeans(q, level.groups, steps)
    return Plan(level, groups, centres, kmeans(k, level.clusters, steps)[0])


def kmeans(x: Tensor, count: int, steps: Steps) -> tuple[Tensor, Tensor]:
    """Each token's centre, and the centres. Steps on a sample move them nearly as well, for less."""
    centres = x.index_select(0, _scattered(count, x.shape[0], x.device))
    origin = centres[:1]  # any point among the tokens: distances from it keep their digits
    for sample in (x[::5], x[1::3], x[2::3], x):
        # −½ ‖token − centre‖² is token · direction + offset, and a term that is the same for every centre.
        directions = centres - origin
        members, sums = steps.assign(sample, directions, -0.5 * (directions * (centres + origin)).sum(1))
        centres = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], centres)
    return members, centres


def exact_queries(q: Tensor, plan: Plan) -> Tensor:
    """The queries that see every key."""
    distances = (q.detach() - plan.centres.index_select(0, plan.groups)).square().sum(1)
    outlying = distances[LEADING:].topk(OUTLYING).indices + LEADING
    return torch.cat([torch.arange(LEADING, device=q.device), outlying])


def attend_head(q: Tensor, k: Tensor, v: Tensor, plan: Plan, steps: Steps) -> Tensor:
    rows = exact_queries(q, plan)
    return steps.attend_groups(q, k, v, plan).index_copy(
        0, rows, exact_softmax(q.index_select(0, rows), k, v)
    )


def exact_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For a few queries, which fused attention would leave to one thread."""
    return (q @ k.mT).softmax(-1) @ v


def _scattered(count: int, tokens: int, device: torch.device, first: float = 0.5) -> Tensor:
    """Places by the golden ratio. Evenly spaced ones can all fall in one column of a picture."""
    turns = first + torch.arange(count, device="cpu").double() * ((math.sqrt(5) - 1) / 2)
    # An engine that runs an export with fewer digits could round up to one past the last token.
    return ((turns - turns.floor()) * tokens).long().clamp(max=tokens - 1).to(device)


def _finite(q: Tensor) -> Tensor:
    """A NaN in one query must reach neither its group's mean nor the check."""
    return q.nan_to_num(0.0, 0.0, 0.0)
