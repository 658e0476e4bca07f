"""The stored values that stand for black and for white."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lisa_models.errors import InputError

OPTION = "--pixel-range {low},{high}"  # how a message tells the user to give one
DEEPEST_STATED = 2**12 - 1  # a header that allows more may only give the size of the container
DARK = 1 / 4  # of the way from black to white, as 14 bits are in 16
FLAT = 1 / 16


class Extent(NamedTuple):
    low: float
    high: float
    shared_high: float  # the most that two neighbours both reach, which a hot pixel does not raise

    def is_faint(self, pixel_range: Sequence[float]) -> bool:
        """Whether the picture would come out dark or flat."""
        black, white = pixel_range
        low, high = max(self.low, black), min(self.shared_high, white)
        return high - black <= DARK * (white - black) or high - low <= FLAT * (white - black)


def needs_range(declared: tuple[int, int] | None, extent: Extent | None) -> bool:
    """Cameras put 10 or 12 bits in 16 without saying so. Nothing tells that from a dark picture."""
    return not declared or (declared[1] > DEEPEST_STATED and extent is not None and extent.is_faint(declared))


def why_range_is_needed(
    declared: tuple[int, int] | None, extent: Extent | None, option: str, with_others: Extent | None = None
) -> str:
    """The advice also suits the pictures that `with_others` covers."""
    extent = extent or Extent(0, 1, 1)
    found = f"run from {number(extent.low)} to {number(extent.high)}"
    if declared:
        cause = f"the values {found}, too little of the file's 0 to {declared[1]} to tell black and white"
    else:
        cause = f"signed, 32-bit and floating-point pixels have no fixed black and white. These {found}"
    return f"{cause}: give your camera's range, or {advice(with_others or extent, option)}"


def advice(extent: Extent, option: str) -> str:
    """The first range clips no measured value: the brightest few may be the cells."""
    whole, usual = (range_to_suggest(extent.low, high) for high in (extent.high, extent.shared_high))
    if usual[1] - usual[0] > DARK * (whole[1] - whole[0]):
        return spelled(option, whole)
    return f"{spelled(option, whole)} (if the brightest lone pixels are faults, {spelled(option, usual)})"


def checked_pixel_range(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        low, high = value
        valid = -math.inf < low < high < math.inf
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise InputError(f"a pixel range is two numbers, the lower first, such as 0 and 4095; not {value!r}.")
    return low, high


def to_shares(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """In float32, from 0 at the range's low end to 1 at its high end. NaN is 0."""
    low, high = pixel_range
    above: np.ndarray = np.subtract(values, low, dtype="float32" if values.itemsize <= 2 else "float64")
    return np.nan_to_num(above.clip(0, high - low) / (high - low), copy=False).astype(np.float32, copy=False)


def to_levels(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """`to_shares` in 8 bits."""
    low, high = pixel_range
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    above: np.ndarray = np.subtract(values, low, dtype="float32" if values.itemsize <= 2 else "float64")
    if values.dtype.kind != "f" and (count := high - low + 1) % 256 == 0:
        levels = above / (count // 256)  # equal bins, which for a whole depth are the top 8 bits
    else:
        levels = above.clip(0, high - low) * (255 / (high - low)) + 0.5
    return np.nan_to_num(levels.clip(0, 255), copy=False).astype(np.uint8)


def range_to_suggest(low: float, high: float) -> tuple[float, float]:
    """One that holds these values: a camera's whole depth, or 0 to 1, if they fill much of it."""
    if low == high > 0:  # one shade, which would otherwise be black
        low = 0
    if low >= 0 and high >= 1 / 2:
        top = 1 if high <= 1 else 2 ** math.ceil(high).bit_length() - 1
        if high - low > top / 3:
            return 0, top
    return low, high if high > low else low + 1


def number(value: float) -> str:
    """In a form that an option takes back."""
    return str(int(value)) if value == int(value) else f"{value:.7g}"


def spelled(option: str, pixel_range: Sequence[float]) -> str:
    low, high = map(number, pixel_range)
    return option.format(low=low, high=high)
