"""Threads that share the cores with other programs. Each library reads these settings once, as it loads."""

import os

# By default an idle OpenMP thread spins for milliseconds, on the core that the thread it awaits may need.
# A short spin still bridges most gaps between two operators.
OPENMP = {
    "GOMP_SPINCOUNT": "1000",  # GNU's, in PyTorch for Linux
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's, in milliseconds
}


def shorten_spinning() -> None:
    _set_unless_chosen(OPENMP, "OMP_WAIT_POLICY", "KMP_LIBRARY")


def leave_room_beside_blas() -> None:
    """OpenBLAS awaits its threads by spinning, whatever it is told, so each needs a core to itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    settings = {
        "OPENBLAS_NUM_THREADS": str(max(1, cores // 2)),
        "OPENBLAS_THREAD_TIMEOUT": "16",  # an idle thread sleeps after 2^16 cycles
    }
    _set_unless_chosen(settings, "OMP_NUM_THREADS", "GOTO_NUM_THREADS")


def _set_unless_chosen(settings: dict[str, str], *related: str) -> None:
    """Any setting of the user's own leaves that library wholly to them."""
    if os.environ.keys().isdisjoint([*settings, *related]):
        os.environ.update(settings)
