"""Reading a picture as a viewer would show it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from lisa_models.pictures.bands import Bands, upright_bands
from lisa_models.pictures.deep import DeepPixels, deep_pixels
from lisa_models.pictures.opening import SIDEWAYS, open_image, turn_of, turned_size
from lisa_models.pictures.pixel_range import (
    OPTION,
    checked_pixel_range,
    number,
    range_to_suggest,
    spelled,
    to_levels,
)

HUGE_PIXELS = 2**25  # smaller pictures cost little memory, and reach a model exactly as timm would give them
DRAFT_MARGIN = 2  # of a JPEG's coarse decoding over the size wanted, so that the last filter decides the look

WidthHeight = tuple[int, int]


def read_image(
    path: str | os.PathLike,
    short_side: int | None = None,
    pixel_range: Sequence[float] | None = None,
    *,
    option: str = OPTION,
) -> Image.Image:
    """An upright RGB image, with white behind any transparency.

    Args:
        short_side: a larger picture is shrunk to this.
        pixel_range: the values of black and white in a file of over 8 bits; by default, its whole depth.
        option: how a refusal tells the user to give a pixel range.
    """
    pixel_range = checked_pixel_range(pixel_range)
    with open_image(path) as stored:
        if short_side:
            stored.draft(None, (short_side, short_side))  # JPEG can skip the detail while decoding
        bands = _decode(stored, pixel_range, option)
        if not short_side or min(bands.size) <= short_side:
            return bands.whole()
        width, height = (round(side * short_side / min(bands.size)) for side in bands.size)
        resize = bands.resized if is_huge(stored) else bands.whole().resize
        return resize((width, height), Image.Resampling.BICUBIC)


def read_shrinking_huge(
    path: str | os.PathLike,
    size_for: Callable[[WidthHeight], WidthHeight],
    resample: Image.Resampling = Image.Resampling.BICUBIC,
    pixel_range: Sequence[float] | None = None,
) -> tuple[Image.Image, WidthHeight]:
    """`read_image`, and the picture's full size. A huge one comes shrunk to `size_for` that size."""
    pixel_range = checked_pixel_range(pixel_range)
    with open_image(path) as stored:
        if is_huge(stored) and stored.format in ("JPEG", "MPO"):
            full = turned_size(stored)
            if image := _from_draft(stored, size_for(full), resample):
                return image, full
        bands = _decode(stored, pixel_range, OPTION)
        if is_huge(stored) and math.prod(size := size_for(bands.size)) < math.prod(bands.size):
            return bands.resized(size, resample), bands.size
        return bands.whole(), bands.size


def is_huge(stored: Image.Image) -> bool:
    return stored.width * stored.height > HUGE_PIXELS


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "La":  # Pillow's only way out of it
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode(stored: ImageFile, pixel_range: Sequence[float] | None, option: str) -> Bands:
    if deep := deep_pixels(stored):
        return _to_eight_bits(deep, pixel_range, option).converted(to_rgb)
    bands = upright_bands(stored)
    if stored.mode == "RGB" and not stored.has_transparency_data and turn_of(stored) is None:
        return replace(bands, ready=stored._new(stored.im))  # the decoder's memory, without the file
    return bands.converted(to_rgb)


def _from_draft(stored: Any, size: WidthHeight, resample: Image.Resampling) -> Image.Image | None:
    """A JPEG decoded at a half, a quarter or an eighth of its size; `None` if that is too coarse."""
    turn, full = turn_of(stored), stored.size
    width, height = size[::-1] if turn in SIDEWAYS else size
    _, box = stored.draft(None, (DRAFT_MARGIN * width, DRAFT_MARGIN * height))
    if stored.size == full:
        return None
    image = to_rgb(stored).resize((width, height), resample, box)  # its last pixels may be partial ones
    return image if turn is None else image.transpose(turn)


def _to_eight_bits(deep: DeepPixels, pixel_range: Sequence[float] | None, option: str) -> Bands:
    if pixel_range and deep.lacks_low_bytes:
        raise ValueError(
            "Pillow decodes only 8 of the 16 bits of compressed colour planes, too few for a pixel range; "
            "save it uncompressed or interleaved"
        )
    if not (pixel_range := pixel_range or deep.declared):
        values = deep.measured()
        low, high = (values.min().item(), values.max().item()) if values.size else (0, 1)
        raise ValueError(
            f"signed, 32-bit and floating-point pixels have no fixed black and white. These run from "
            f"{number(low)} to {number(high)}: give a range, such as "
            f"{spelled(option, range_to_suggest(low, high))}"
        )

    def rows(span: slice) -> Image.Image:
        levels = to_levels(deep.values[span], pixel_range)
        if deep.inverted:
            levels = 255 - levels
        return Image.fromarray(levels if deep.alpha is None else np.dstack([levels, deep.alpha[span]]))

    return Bands(deep.size, rows)
