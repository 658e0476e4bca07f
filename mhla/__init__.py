"""Learn one layer of multi-head linear attention exactly, and certify the result.

After Yau et al., "Learning Linear Attention in Polynomial Time" (arXiv:2410.10101).
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["MHLA", "Certificate", "Counterexample", "InputError", "MHLARegressor", "certify"]

# Here, because `mhla --help` shows them.
DEFAULT_MEMORY_LIMIT_GB = 4.5  # admits width 24
DEFAULT_MAX_STEPS, DEFAULT_MAX_CELLS = 10_000, 1024


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


if TYPE_CHECKING:
    from .certificate import Certificate, Counterexample, certify
    from .model import MHLA
    from .regressor import MHLARegressor
else:

    def __getattr__(name: str) -> object:
        """SciPy and scikit-learn load on first use, so that `mhla --help` does without them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"MHLA": "model", "MHLARegressor": "regressor"}.get(name, "certificate")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
