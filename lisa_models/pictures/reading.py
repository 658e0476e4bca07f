"""Reading a picture as a viewer would show it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lisa_models.pictures.opening import open_image, orientation, raster_of
from lisa_models.pictures.picture import (
    LAST_ROW_FIRST,
    SIDEWAYS,
    AnyImage,
    DeepImage,
    for_display,
    paste,
    to_array,
    to_rgb,
    transform_to_srgb,
    turned,
    turned_size,
)
from lisa_models.pictures.pixel_range import OPTION, checked_pixel_range, needs_range, why_range_is_needed

HUGE_PIXELS = 2**25  # smaller pictures cost little memory, and reach a model exactly as timm would give them
DRAFT_MARGIN = 2  # of a JPEG's coarse decoding over the size wanted, so that the last filter decides the look
BAND_PIXELS = 2**21
JPEGS = ("JPEG", "MPO")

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
        if short_side and stored.format in JPEGS:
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
        if is_huge(stored) and stored.format in JPEGS:
            turn, undrafted = orientation(stored), stored.size
            full = turned_size(undrafted, turn)
            width, height = turned_size(size_for(full), turn)
            # A half, a quarter or an eighth of the size. The box leaves out the last, partial pixels.
            _, box = stored.draft(None, (DRAFT_MARGIN * width, DRAFT_MARGIN * height))
            if stored.size != undrafted:
                return turned(to_rgb(stored).resize((width, height), resample, box), turn), full
        bands = _decode(stored, pixel_range, OPTION, full_depth=True)
        if is_huge(stored) and math.prod(size := size_for(bands.size)) < math.prod(bands.size):
            return bands.resized(size, resample), bands.size
        return bands.whole(), bands.size


def is_huge(stored: Any) -> bool:
    return stored.width * stored.height > HUGE_PIXELS


@dataclass(frozen=True)
class Bands:
    """A decoded picture, handled a band of rows at a time, so that no step needs a copy of the whole."""

    size: WidthHeight
    rows: Callable[[slice], Any]  # a Pillow image or a `DeepImage`
    ready: Image.Image | None = None  # the whole, if it is at hand

    def resized(self, size: WidthHeight, resample: Image.Resampling) -> AnyImage:
        """Pillow's own two passes, though it may take them in the other order."""
        width, height, step = size[0], self.size[1], max(1, BAND_PIXELS // self.size[0])
        if isinstance(row := self.rows(slice(0, 1)), DeepImage):
            narrow: AnyImage = DeepImage(np.empty((height, width, row.values.shape[-1]), np.float32))
        else:
            narrow = Image.new("RGB", (width, height))
        for top in range(0, height, step):
            band = self.rows(slice(top, min(top + step, height)))
            band = band if band.width == width else band.resize((width, band.height), resample)
            paste(narrow, band, (0, top))
        return narrow if narrow.size == size else narrow.resize(size, resample)

    def whole(self) -> AnyImage:
        return self.ready or self.resized(self.size, Image.Resampling.NEAREST)


def _decode(stored: Any, pixel_range: Sequence[float] | None, option: str, full_depth: bool) -> Bands:
    if raster := raster_of(stored):
        if raster.is_deep and not pixel_range and needs_range(raster.declared, extent := raster.extent()):
            raise ValueError(why_range_is_needed(raster.declared, extent, option))
        ends = pixel_range if pixel_range and raster.is_deep else raster.declared or (0, 255)
        convert = raster.deep_rows if full_depth and raster.is_deep else raster.rows
        return Bands(raster.size, partial(convert, pixel_range=ends))

    stored.load()
    turn = orientation(stored)
    width, height = turned_size(stored.size, turn)

    def rows(span: slice) -> Image.Image:
        first, last = span.start, span.stop
        if turn in LAST_ROW_FIRST:
            first, last = height - last, height - first
        box = (first, 0, last, width) if turn in SIDEWAYS else (0, first, width, last)
        return to_rgb(turned(stored.crop(box), turn))

    is_srgb = stored.mode == "RGB" and not transform_to_srgb(stored.info.get("icc_profile"), "RGB")
    is_ready = is_srgb and not stored.has_transparency_data and turn == 1
    return Bands((width, height), rows, stored if is_ready else None)


def read_normalised(
    path: Path, size: tuple[int, int], preprocessing: dict[str, Any], is_bgr: bool = False
) -> torch.Tensor:
    """A batch of one for a model: the picture's largest central part of that shape, at that size."""
    picture = read_picture(path, max(size), preprocessing.get("pixel_range"))
    (height, width), (across, down) = size, picture.size
    zoom = max(width / across, height / down)
    left, top = max(0, across - width / zoom) / 2, max(0, down - height / zoom) / 2
    picture = picture.resize((width, height), box=(left, top, across - left, down - top))
    pixels = torch.tensor(to_array(picture, preprocessing["input_size"][0])) / 255
    mean, std = (torch.tensor(preprocessing[name]) for name in ("mean", "std"))
    return (((pixels.flip(-1) if is_bgr else pixels) - mean) / std).permute(2, 0, 1)[None].contiguous()
