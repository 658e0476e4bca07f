"""What trades likeness for speed."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

TOLERANCE = 0.08
EXACT_BELOW = 1400  # past DINOv2's own 518 pixels, so that a model at its usual size keeps every bit


@dataclass(frozen=True, init=False)
class LandmarkOptions:
    """`None` means the default."""

    tolerance: float
    exact_below: int

    def __init__(self, tolerance: float | None = None, exact_below: int | None = None) -> None:
        tolerance = TOLERANCE if tolerance is None else tolerance
        exact_below = EXACT_BELOW if exact_below is None else exact_below
        if isinstance(tolerance, bool) or not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
            raise ValueError(f"tolerance must be a number from 0 up, such as {TOLERANCE}; got {tolerance!r}")
        if isinstance(exact_below, bool) or not (isinstance(exact_below, Integral) and exact_below >= 0):
            raise ValueError(f"exact_below must be a whole number from 0 up, got {exact_below!r}")
        object.__setattr__(self, "tolerance", float(tolerance))
        object.__setattr__(self, "exact_below", int(exact_below))
