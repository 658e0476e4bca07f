"""The stored values that stand for black and for white."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lisa_models.errors import InputError

OPTION = "--pixel-range {low},{high}"  # how a message tells the user to give one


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


def to_levels(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """Eight bits, from black at the range's low end to white at its high end. NaN is black."""
    low, high = pixel_range
    above: np.ndarray = np.subtract(values, low, dtype="float32" if values.itemsize <= 2 else "float64")
    if values.dtype.kind != "f" and (count := high - low + 1) % 256 == 0:
        levels = above / (count // 256)  # equal bins, which for a whole depth are the top 8 bits
    else:
        levels = above * (255 / (high - low)) + 0.5
    return np.nan_to_num(levels.clip(0, 255), copy=False).astype(np.uint8)


def range_to_suggest(low: float, high: float) -> tuple[float, float]:
    """One that holds these values: a camera's whole depth, or 0 to 1, if they fill much of it."""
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
