"""The backends, in the order in which `auto` tries them, and the choice among them."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from lisa_models.errors import BackendError, InputError
from lisa_models.ops.backend import Backend
from lisa_models.ops.lisa import reference
from lisa_models.ops.lisa.native import NativeBackend
from lisa_models.ops.lisa.operands import Settings, Weights
from lisa_models.ops.lisa.plain import PlainBackend, PortableBackend
from lisa_models.ops.lisa.triton.backend import TRITON
from lisa_models.ops.torch_internals import is_in_backward_pass

ORDER = (
    TRITON,
    NativeBackend(),
    PortableBackend(),  # runs every call, so `auto` goes no further
    PlainBackend("reference", reference.attend),
)
BY_NAME = {backend.name: backend for backend in ORDER}
BACKENDS = ("auto", *BY_NAME)


class _Request(threading.local):
    backend: str | None = None


_request = _Request()
_request.backend = None  # torch.compile guards on the instance's attribute


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run LiSA on the named backend in this thread. Overrides the variable `LISA_BACKEND`."""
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


def choose_backend(requested: str, qkv: torch.Tensor, weights: Weights, settings: Settings) -> Backend:
    """The first backend that can run a call. One that was asked for by name runs or raises."""
    if requested == "auto":
        for backend in ORDER:
            if not (backend.obstacle(qkv, weights, settings) or backend.doubt(qkv, weights, settings)):
                return backend
    if obstacle := BY_NAME[requested].obstacle(qkv, weights, settings):
        raise BackendError(
            f"the {requested} backend cannot run this call: {obstacle}. Use the 'auto' or 'portable' backend"
        )
    return BY_NAME[requested]


def describe_backends() -> dict[str, str]:
    """Whether each backend can run on this machine, and why not."""
    return {backend.name: backend.describe() for backend in ORDER}


def explain_choice(device: torch.device | str) -> tuple[str, str]:
    """The backend that a default layer takes on `device`, and the reason."""
    device, requested = torch.device(device), requested_backend()
    if requested != "auto":
        obstacle = BY_NAME[requested].device_obstacle(device)
        return requested, "asked for by name" + (f", but cannot run: {obstacle}" if obstacle else "")
    passed_over = []
    for backend in ORDER:
        if not (obstacle := backend.device_obstacle(device)):
            break
        passed_over.append(f"{backend.name} cannot run: {obstacle}")
    return backend.name, "; ".join(passed_over) if isinstance(backend, PlainBackend) else backend.merit


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"unknown {source} {name!r}; choose one of {', '.join(BACKENDS)}")
    return name
