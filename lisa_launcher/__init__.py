"""The start of the `lisa` and `mhla` commands, before any library loads.

It lies outside both packages because importing a library must change no setting.
"""

import ctypes
import importlib
import itertools
import os
import platform
import sys

# By default an idle OpenMP thread spins for milliseconds, on the core that the thread it awaits may need.
# A short spin still bridges most gaps between two operators.
SHORT_SPIN = {
    "GOMP_SPINCOUNT": "1000",  # GNU's, in PyTorch for Linux
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's, in milliseconds
}
# A short spin slows a rival's many small operators more than our one fused kernel, which would flatter LiSA.
TIME_RIVALS = ("bench", "doctor")
# glibc hands freed memory back at once, and each step then faults the same pages in again. These are
# mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes. Larger tensors still go back, and leave no holes.
KEEP_FREED = {-1: 2**29, -3: 2**25}

_runs_lisa = False


def lisa() -> None:
    global _runs_lisa
    _runs_lisa = True
    words = (word for before, word in itertools.pairwise(sys.argv) if before != "--import")
    if next((word for word in words if not word.startswith("-")), None) not in TIME_RIVALS:
        _set_unless_chosen(SHORT_SPIN, "OMP_WAIT_POLICY", "KMP_LIBRARY")
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in KEEP_FREED.items():
            ctypes.CDLL(None).mallopt(option, value)
    importlib.import_module("lisa_models.cli.app").main()


def mhla() -> None:
    _set_unless_chosen(SHORT_SPIN, "OMP_WAIT_POLICY", "KMP_LIBRARY")
    # The solvers run in OpenBLAS, which awaits its threads by spinning, so each needs a core to itself.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    blas = {
        "OPENBLAS_NUM_THREADS": str(max(1, cores // 2)),
        "OPENBLAS_THREAD_TIMEOUT": "16",  # an idle thread sleeps after 2^16 cycles
    }
    _set_unless_chosen(blas, "OMP_NUM_THREADS", "GOTO_NUM_THREADS")
    importlib.import_module("mhla.cli").main()


def runs_lisa() -> bool:
    """Whether this process is the `lisa` command. `python -m lisa_models` imports the package before that."""
    is_main = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("lisa_models", "-mlisa_models")
    return _runs_lisa or is_main


def _set_unless_chosen(settings: dict[str, str], *related: str) -> None:
    """Any setting of the user's own leaves that library wholly to them."""
    if os.environ.keys().isdisjoint([*settings, *related]):
        os.environ.update(settings)
