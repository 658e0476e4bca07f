"""Landmark attention as one node of an ONNX export, for whoever exports to fill in.

A trace follows only one side of `exact_below`, and would repeat the whole formula for each block.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.torch_internals import is_exported

DOMAIN = "lisa"


class Case(NamedTuple):
    """All that a node's formula depends on, besides q, k and v."""

    width: int
    scale: float
    options: LandmarkOptions


_cases: ContextVar[dict[Case, str] | None] = ContextVar("cases", default=None)


@contextmanager
def collecting() -> Iterator[dict[Case, str]]:
    """Within this, an export leaves nodes. Gives each case that it meets, with its operator's name."""
    cases: dict[Case, str] = {}
    token = _cases.set(cases)
    try:
        yield cases
    finally:
        _cases.reset(token)


def is_wanted() -> bool:
    return is_exported() and not torch.compiler.is_dynamo_compiling() and _cases.get() is not None


def node(q: Tensor, k: Tensor, v: Tensor, case: Case) -> Tensor:
    cases = _cases.get()
    assert cases is not None
    name = cases.setdefault(case, f"Landmark{len(cases)}")
    inputs = (q, k, v)
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{name}", inputs, dtype=q.dtype, shape=q.shape, version=1)
