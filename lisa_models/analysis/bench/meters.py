"""Measuring time and memory."""

import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from lisa_models.runtime.hardware import timed


def median_seconds(calls: Sequence[Callable[[], object]], count: int, warm_up: int = 1) -> list[float]:
    """On a CPU, and in turns, so that a change in the machine's speed falls on all alike."""
    turns = [[timed(call, torch.device("cpu"))[1] for call in calls] for _ in range(warm_up + count)]
    return [statistics.median(times) for times in zip(*turns[warm_up:], strict=True)]


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that PyTorch's allocator holds during `work`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def usable_bytes(device: torch.device) -> float:
    """What one rival may take."""
    if device.type == "cuda":
        return 0.8 * torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # as on Windows, where we assume 8 GB
        return 0.4 * 8e9
    return 0.4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def kept_bytes(forward: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """The activations that `forward` saves for the backward pass."""
    saved: dict[int, torch.UntypedStorage] = {}
    parameters = list(parameters)
    matrices = {parameter.shape: parameter.dtype for parameter in parameters if parameter.ndim == 2}

    def record(tensor: Tensor) -> None:
        is_cast_weight = tensor.ndim == 2 and matrices.get(tensor.T.shape, tensor.dtype) != tensor.dtype
        if not is_cast_weight:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
        forward()
    for parameter in parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())


def product_rate(device: torch.device, dtype: torch.dtype, duration: float) -> float:
    """Multiply-accumulates per second in one large matrix product, at its best over `duration` seconds."""
    side = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times) < duration:
        times.append(timed(lambda: torch.mm(a, b, out=out), device)[1])
    return side**3 / min(times)
