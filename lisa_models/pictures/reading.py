"""Reading a picture as a viewer would show it."""

import os
from collections.abc import Sequence

import numpy as np
from PIL import Image

from lisa_models.pictures.deep import DeepPixels, deep_pixels
from lisa_models.pictures.opening import open_image, upright
from lisa_models.pictures.pixel_range import (
    OPTION,
    checked_pixel_range,
    number,
    range_to_suggest,
    spelled,
    to_levels,
)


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
        if deep := deep_pixels(stored):
            image = to_rgb(_to_eight_bits(deep, pixel_range, option))
        else:
            if short_side:
                stored.draft(None, (short_side, short_side))  # JPEG can skip the detail while decoding
            image = to_rgb(upright(stored))
    if short_side and min(image.size) > short_side:
        width, height = (round(side * short_side / min(image.size)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "La":  # Pillow's only way out of it
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(deep: DeepPixels, pixel_range: Sequence[float] | None, option: str) -> Image.Image:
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
    levels = to_levels(deep.values, pixel_range)
    if deep.inverted:
        levels = 255 - levels
    return Image.fromarray(levels if deep.alpha is None else np.dstack([levels, deep.alpha]))
