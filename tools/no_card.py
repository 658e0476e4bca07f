"""A stand-in for an NVIDIA driver. Triton compiles, tunes and launches as usual, and no kernel runs."""

import contextlib
import re
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # per block


class Launch(NamedTuple):
    name: str
    programs: int
    arguments: dict[str, Any]
    binary: "Binary"


class Binary(NamedTuple):
    cubin: bytes
    shared: int

    def registers_and_spills(self) -> tuple[int, int]:
        """For each thread: its registers, and the bytes of its stack, which is where spills go."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        return int(usage["REG"]), int(usage["STACK"])


class Driver:
    """`launches` lists what would have run, unless it is `None`. `timed` counts the tuner's timings."""

    def __init__(self, capability: int) -> None:
        self.capability, self.utils, self.timed = capability, self, 0
        self.launches: list[Launch] | None = []
        self.tuning_key = uuid.uuid4().hex
        self._functions: list[Any] = []

    def unload(self) -> None:
        """Compiled kernels outlive this driver, and Triton would ask the real one to unload them."""
        for function in self._functions:
            for compiled in function.device_caches[self.capability][0].values():
                compiled.module = compiled._run = None

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return name, Binary(cubin, shared), 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        names = source.fn.arg_names
        self._functions.append(source.fn)

        def launch(x: int, y: int, z: int, _stream: int, binary: Binary, *rest: Any) -> None:
            if self.launches is not None:
                arguments = dict(zip(names, rest[4:], strict=True))  # after the metadata and the hooks
                self.launches.append(Launch(metadata.name, x * y * z, arguments, binary))

        return launch

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def time(call: Callable[[], None], **_: Any) -> list[float]:
            """Each candidate is faster than the one before."""
            call()
            self.timed += 1
            return [1 / self.timed] * 3

        return time


@contextlib.contextmanager
def pretend_card(capability: int) -> Iterator[Driver]:
    """Tensors stay on the CPU, and the `triton` backend takes them. It has an H100's multiprocessors."""
    driver = Driver(capability)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        # Made-up timings must never be taken for a real card's.
        mock.patch("triton.runtime.autotuner.triton_key", lambda: driver.tuning_key),
        mock.patch("lisa_models.ops.lisa.triton.backend.INTERPRETED", True),
        mock.patch("lisa_models.ops.lisa.triton.plan.multiprocessors", lambda _: 132),
        mock.patch.dict("lisa_models.ops.lisa.triton.launch._plans", clear=True),
    ):
        try:
            yield driver
        finally:
            driver.unload()


@contextlib.contextmanager
def fixed_choices() -> Iterator[None]:
    """Deterministic mode, without its filling of fresh memory."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
        torch.utils.deterministic.fill_uninitialized_memory = True
