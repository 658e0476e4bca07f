"""Landmark attention as one node of an ONNX export, for whoever exports to fill in.

A trace cannot follow the operator's choices, and would repeat its whole formula for each block.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.torch_internals import is_exported

DOMAIN = "lisa"


class Case(NamedTuple):
    """All that a node's formula depends on, besides q, k and v."""

    width: int
    value_width: int
    scale: float
    options: LandmarkOptions


_cases: ContextVar[dict[Case, int] | None] = ContextVar("cases", default=None)


@contextmanager
def collecting() -> Iterator[dict[Case, int]]:
    """Within this, an export leaves nodes, and a plain call is exact softmax, against which to check them.

    Gives the cases that it meets, each with its most tokens in a plain call. The first's node is `Landmark0`.
    """
    cases: dict[Case, int] = {}
    token = _cases.set(cases)
    try:
        yield cases
    finally:
        _cases.reset(token)


def is_wanted() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _cases.get() is not None


def node(q: Tensor, k: Tensor, v: Tensor, scale: float, options: LandmarkOptions) -> Tensor:
    cases, case = _cases.get(), Case(q.shape[3], v.shape[3], scale, options)
    assert cases is not None
    tokens = cases.setdefault(case, 0)
    if not is_exported():
        cases[case] = max(tokens, min(q.shape[2], k.shape[2]))
        return F.scaled_dot_product_attention(q, k, v, scale=scale)
    name, shape = f"{DOMAIN}::Landmark{list(cases).index(case)}", (*q.shape[:3], v.shape[3])
    return torch.onnx.ops.symbolic(name, (q, k, v), dtype=q.dtype, shape=shape, version=1)
