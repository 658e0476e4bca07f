"""Where a command runs: the device, the precision and, under torchrun, the other processes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lisa_models.errors import InputError
from lisa_models.runtime.settings import Precision

Result = TypeVar("Result")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    training_precision: Precision
    scoring_precision: Precision
    workers: int
    rank: int = 0
    world_size: int = 1
    asked_precision: Precision = Precision.auto

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def autocast(self, training: bool = False) -> torch.autocast:
        precision = self.training_precision if training else self.scoring_precision
        dtype = torch.float16 if precision == Precision.fp16 else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=precision != Precision.fp32)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all processes."""
        if self.world_size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def on_primary(self, action: Callable[[], Result]) -> Result:
        """Run `action` in the first process only, and give every process its result or its refusal."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_primary:
            try:
                outcome[0] = action()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def describe(self, training: bool = True) -> str:
        if self.device.type == "cuda":
            place = torch.cuda.get_device_name(self.device)
        elif self.device.type == "mps":
            place = "Apple GPU"
        else:
            threads = torch.get_num_threads()
            place = f"CPU, {threads} thread{'s' if threads > 1 else ''}"
        processes = f", in each of {self.world_size} processes" if self.world_size > 1 else ""
        return f"{place}, {self.training_precision if training else self.scoring_precision}{processes}"


def choose_hardware(
    device: str = "auto", precision: Precision = Precision.auto, workers: int | None = None
) -> Hardware:
    """One process. `auto` means a CUDA GPU and mixed precision where there is one."""
    chosen = _parse_device(device)
    on_gpu = chosen.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(chosen)
    training, scoring = _best_precisions(chosen) if precision == Precision.auto else (precision, precision)
    if workers is None:  # on a CPU they would only take cores from the model
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else 0
    return Hardware(chosen, training, scoring, workers, asked_precision=precision)


@contextmanager
def join_processes(device: str, precision: Precision, workers: int | None) -> Iterator[Hardware]:
    """`choose_hardware`, joined with the other processes if torchrun started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield choose_hardware(device, precision, workers)
        return
    kind = _parse_device(device).type
    if kind == "mps":
        raise InputError("processes cannot share an Apple GPU. Run without torchrun, or give --device cpu.")
    on_gpu = kind == "cuda"
    own = choose_hardware(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else device, precision, workers)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield replace(own, rank=dist.get_rank(), world_size=dist.get_world_size())
    finally:
        dist.destroy_process_group()


def timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result, and its seconds by the wall clock, so that a GPU's launch overhead counts."""
    _wait_for(device)
    start = time.perf_counter()
    result = work()
    _wait_for(device)
    return result, time.perf_counter() - start


def cpu_has_bf16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _best_precisions(device: torch.device) -> tuple[Precision, Precision]:
    """For training and for scoring. Emulated bf16 is slower than fp32, so the hardware must have it."""
    if device.type == "mps":
        return Precision.fp32, Precision.fp32
    if device.type == "cuda":
        half = Precision.bf16 if torch.cuda.is_bf16_supported(including_emulation=False) else Precision.fp16
        return half, half
    # Scoring leaves fp32 only in `optimize`, which first checks the likeness.
    return Precision.bf16 if cpu_has_bf16() else Precision.fp32, Precision.fp32


def _parse_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in ("cpu", *gpus):
        raise InputError(
            f"there is no device {name!r} here. Give --device one of: {', '.join(['cpu', *gpus])}."
        )
    return torch.device(full_name)
