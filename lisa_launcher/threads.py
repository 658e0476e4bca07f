"""How long idle threads spin before they sleep. Each library reads this once, as it loads."""

import os

# By default an idle OpenMP thread spins for milliseconds, on the core that the thread it awaits may need.
# A short spin still bridges the gap between two operators.
OPENMP = {
    "GOMP_SPINCOUNT": "3000",  # GNU's, in PyTorch for Linux
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's, in milliseconds
}


def shorten_spinning() -> None:
    """Any setting of the user's own leaves OpenMP wholly to them."""
    if os.environ.keys().isdisjoint([*OPENMP, "OMP_WAIT_POLICY", "KMP_LIBRARY"]):
        os.environ.update(OPENMP)
