"""The choice among backends."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterator

import torch

from lisa_models.errors import BackendError, InputError
from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.native import library as native_library
from lisa_models.ops.operands import Settings, Weights

BACKENDS = ("auto", "reference", "portable", "native", "triton")
_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_TRITON_OPT_IN = "triton has not been tested on a real GPU; LISA_BACKEND=triton opts in"
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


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


def choose_backend(requested: str, qkv: torch.Tensor, weights: Weights, settings: Settings) -> str:
    """The backend that runs a call. One that was asked for by name runs or raises."""
    if requested in ("reference", "portable"):
        return requested
    fused = "native" if requested == "auto" else requested
    obstacle = _call_obstacle(qkv.dtype, settings) or _backend_obstacle(fused, qkv.device)
    if obstacle is None and fused == "triton":
        obstacle = _triton_limit(qkv, weights, settings)
    if obstacle is None:
        return fused
    if requested == "auto":
        return "portable"
    raise BackendError(
        f"the {fused} backend cannot run this call: {obstacle}. Use the 'auto' or 'portable' backend"
    )


def describe_backends() -> dict[str, str]:
    """Whether each backend can run on this machine, and why not."""
    native = _backend_obstacle("native", torch.device("cpu"))
    triton = (
        _backend_obstacle("triton", torch.device("cuda")) if torch.cuda.is_available() else "no NVIDIA GPU"
    )
    return {
        "reference": "available",
        "portable": "available",
        "native": f"unavailable: {native}" if native else f"available ({native_library.describe()})",
        "triton": f"unavailable: {triton}" if triton else "available",
    }


def explain_choice(device: torch.device | str) -> tuple[str, str]:
    """The backend that a default layer takes on `device`, and the reason."""
    device, requested = torch.device(device), requested_backend()
    if requested != "auto":
        obstacle = _backend_obstacle(requested, device) if requested in ("native", "triton") else None
        return requested, "asked for by name" + (f", but cannot run: {obstacle}" if obstacle else "")
    if device.type == "cuda":
        obstacle = _backend_obstacle("triton", device)
        return "portable", f"triton cannot run: {obstacle}" if obstacle else _TRITON_OPT_IN
    obstacle = _backend_obstacle("native", device)
    return ("portable", f"native cannot run: {obstacle}") if obstacle else ("native", "the fastest on cpu")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"unknown {source} {name!r}; choose one of {', '.join(BACKENDS)}")
    return name


def _call_obstacle(dtype: torch.dtype, settings: Settings) -> str | None:
    if dtype not in _FUSED_DTYPES:
        return f"it takes fp32, fp16 and bf16, not {dtype}"
    if settings.infinite_beta is not None:
        return "it has no infinite walk"
    if is_traced_or_exported():
        return "a traced or exported model holds standard operators only"
    if torch.compiler.is_compiling():
        return None
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it supports neither torch.func transforms nor forward-mode gradients"
    return None


def _backend_obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "native":
        return (
            native_library.UNAVAILABLE
            if device.type == "cpu"
            else f"it runs on the CPU, not on {device.type}"
        )
    if not _TRITON_INSTALLED:
        return "Triton is not installed"
    if _TRITON_INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "it runs on NVIDIA GPUs only"
    if torch.cuda.get_device_properties(device).major < 8:
        return "it needs compute capability 8.0 or later"
    return None


def _triton_limit(qkv: torch.Tensor, weights: Weights, settings: Settings) -> str | None:
    channels, hops = qkv.shape[-1] // 3, 0
    if weights.fc2_bias is not None:
        hops = weights.fc2_bias.shape[0]
    elif weights.hop_weights is not None:
        hops = weights.hop_weights.shape[-1]
    conv_size = 0 if weights.conv_weight is None else weights.conv_weight.shape[-1]
    # Past these, a head's matrices outgrow shared memory, or the unrolled loops take minutes to compile.
    for name, value, limit in (
        ("head width", channels // settings.num_heads, 64),
        ("dim", channels, 4096),
        ("truncation", hops, 16),
        ("local_window", settings.local_window, 7),
        ("dwc_kernel_size", conv_size, 7),
    ):
        if value > limit:
            return f"its {name} is at most {limit}, not {value}"
    return None
