"""What trades likeness for speed."""

from dataclasses import dataclass
from numbers import Integral

TILE = 8  # the side of a square of queries that share one window
DAMPING = 0.7  # of the first-order term, which overshoots where a query singles out one member
MAX_LANDMARKS, MAX_WINDOW = 4096, 64


@dataclass(frozen=True, init=False)
class LandmarkOptions:
    """`None` means the default."""

    landmarks: int
    window: int
    exact_below: int

    def __init__(
        self, landmarks: int | None = None, window: int | None = None, exact_below: int | None = None
    ) -> None:
        self._set("landmarks", landmarks, 256, 1, MAX_LANDMARKS)
        self._set("window", window, 16, TILE, MAX_WINDOW)
        self._set("exact_below", exact_below, 1400, 0, 2**31 - 1)
        if self.window % 2:
            raise ValueError(f"window must be even, to be centred on a tile of {TILE}; got {window}")

    def _set(self, name: str, value: object, default: int, low: int, high: int) -> None:
        value = default if value is None else value
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            raise ValueError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}")
        object.__setattr__(self, name, int(value))
