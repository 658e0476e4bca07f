"""Reading a picture as a viewer would show it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from lisa_models.pictures.bands import Bands, upright_bands
from lisa_models.pictures.colour import to_rgb, transform_to_srgb
from lisa_models.pictures.decoding import raster_of
from lisa_models.pictures.opening import open_image
from lisa_models.pictures.orientation import orientation_of, turned, turned_size
from lisa_models.pictures.picture import AnyImage, for_display
from lisa_models.pictures.pixel_range import OPTION, checked_pixel_range, needs_range, why_range_is_needed
from lisa_models.pictures.raster import Raster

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
    """An upright sRGB image of 8 bits, with white behind any transparency.

    Args:
        short_side: a larger picture is shrunk to this.
        pixel_range: the values of black and white in a file of over 8 bits; by default, its whole depth.
        option: how a refusal tells the user to give a pixel range.
    """
    return for_display(read_picture(path, short_side, pixel_range, option=option, full_depth=False))


def read_picture(
    path: str | os.PathLike,
    short_side: int | None = None,
    pixel_range: Sequence[float] | None = None,
    *,
    option: str = OPTION,
    full_depth: bool = True,
) -> AnyImage:
    """`read_image` for a model: a file of over 8 bits gives a `DeepImage`."""
    pixel_range = checked_pixel_range(pixel_range)
    with open_image(path) as stored:
        if short_side and _is_jpeg(stored):
            stored.draft(None, (short_side, short_side))  # skips the detail while decoding
        bands = _decode(stored, pixel_range, option, full_depth)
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
) -> tuple[AnyImage, WidthHeight]:
    """`read_picture`, and the picture's full size. A huge one comes shrunk to `size_for` that size."""
    pixel_range = checked_pixel_range(pixel_range)
    with open_image(path) as stored:
        if is_huge(stored) and _is_jpeg(stored):
            full = turned_size(stored.size, orientation_of(stored))
            if image := _from_draft(stored, size_for(full), resample):
                return image, full
        bands = _decode(stored, pixel_range, OPTION, full_depth=True)
        if is_huge(stored) and math.prod(size := size_for(bands.size)) < math.prod(bands.size):
            return bands.resized(size, resample), bands.size
        return bands.whole(), bands.size


def is_huge(stored: Any) -> bool:
    return stored.width * stored.height > HUGE_PIXELS


def _is_jpeg(stored: Any) -> bool:
    return stored.format in ("JPEG", "MPO")


def _decode(stored: Any, pixel_range: Sequence[float] | None, option: str, full_depth: bool) -> Bands:
    if raster := raster_of(stored):
        rows = raster.deep_rows if full_depth and raster.is_deep else raster.rows
        return Bands(raster.size, partial(rows, pixel_range=_range_for(raster, pixel_range, option)))
    bands = upright_bands(stored)
    is_srgb = stored.mode == "RGB" and not transform_to_srgb(stored.info.get("icc_profile"), "RGB")
    if is_srgb and not stored.has_transparency_data and orientation_of(stored) == 1:
        return replace(bands, ready=stored)
    return bands.converted(to_rgb)


def _range_for(raster: Raster, given: Sequence[float] | None, option: str) -> Sequence[float]:
    if raster.is_deep and not given and needs_range(raster.declared, extent := raster.extent()):
        raise ValueError(why_range_is_needed(raster.declared, extent, option))
    return given if given and raster.is_deep else raster.declared or (0, 255)


def _from_draft(stored: Any, size: WidthHeight, resample: Image.Resampling) -> Image.Image | None:
    """A JPEG decoded at a half, a quarter or an eighth of its size; `None` if that is too coarse."""
    turn, full = orientation_of(stored), stored.size
    width, height = turned_size(size, turn)
    _, box = stored.draft(None, (DRAFT_MARGIN * width, DRAFT_MARGIN * height))
    if stored.size == full:
        return None
    # The box is needed as the last pixels may be partial ones.
    return turned(to_rgb(stored).resize((width, height), resample, box), turn)
