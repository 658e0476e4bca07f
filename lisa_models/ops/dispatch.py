"""Which backend was asked for, and which one runs a call. Both operators choose here."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lisa_models.errors import BackendError, InputError
from lisa_models.ops.torch_internals import is_in_backward_pass

BACKENDS = ("auto", "triton", "native", "portable", "reference")  # `auto` tries the others in this order


class _Request(threading.local):
    backend: str | None = None


_request = _Request()
_request.backend = None  # torch.compile guards on the instance's attribute


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run both operators on the named backend in this thread. Overrides the variable `LISA_BACKEND`."""
    previous = _request.backend
    _request.backend = _checked(name, "backend")
    try:
        yield
    finally:
        _request.backend = previous


def requested_backend() -> str:
    return _request.backend or _checked(os.environ.get("LISA_BACKEND") or "auto", "LISA_BACKEND")


def settled_backend(layer: Any) -> str:
    """The request of the layer's latest forward pass.

    Checkpointing recomputes during the backward pass, perhaps after `use_backend` has ended.
    """
    requested = requested_backend()
    if torch.compiler.is_compiling():
        return requested
    settled = layer.__dict__.get("_forward_backend", "auto")
    if settled == requested or is_in_backward_pass():
        return settled
    layer._forward_backend = requested
    return requested


def choose_backend(requested: str, why_not: Callable[[str], str | None]) -> str:
    """The first backend with no reason against it. One that was asked for by name runs or raises."""
    if requested == "auto":
        for name in BACKENDS[1:]:
            if not why_not(name):
                return name
    if reason := why_not(requested):
        raise BackendError(
            f"the {requested} backend cannot run this call: {reason}. Use the 'auto' or 'portable' backend"
        )
    return requested


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"unknown {source} {name!r}; choose one of {', '.join(BACKENDS)}")
    return name
