"""Reading a picture as a viewer would show it."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lisa_models.pictures.opening import open_image, raster_of
from lisa_models.pictures.picture import (
    LAST_ROW_FIRST,
    SIDEWAYS,
    AnyImage,
    DeepImage,
    for_display,
    orientation_of,
    paste,
    to_array,
    to_rgb,
    transform_to_srgb,
    turned,
    turned_size,
)
from lisa_models.pictures.pixel_range import OPTION, checked_pixel_range, needs_range, why_range_is_needed
from lisa_models.pictures.raster import Raster

HUGE_PIXELS = 2**25  # smaller pictures cost little memory, and reach a model exactly as timm would give them
DRAFT_MARGIN = 2  # of a JPEG's coarse decoding over the size wanted, so that the last filter decides the look

WidthHeight = tuple[int, int]

BAND_PIXELS = 2**21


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


def _decode(stored: Any, pixel_range: Sequence[float] | None, option: str, full_depth: bool) -> "Bands":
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


@dataclass(frozen=True)
class Bands:
    """A decoded picture, handled a band of rows at a time, so that no step needs a copy of the whole."""

    size: tuple[int, int]  # width and height
    rows: Callable[[slice], Any]  # a Pillow image or a `DeepImage`
    ready: Image.Image | None = None  # the whole, if it is at hand

    def spans(self) -> Iterator[slice]:
        width, height = self.size
        step = max(1, BAND_PIXELS // width)
        return (slice(top, min(top + step, height)) for top in range(0, height, step))

    def converted(self, convert: Callable[[Image.Image], Image.Image]) -> "Bands":
        return Bands(self.size, lambda span: convert(self.rows(span)))

    def resized(self, size: tuple[int, int], resample: Image.Resampling) -> AnyImage:
        """Pillow's own two passes, though it may take them in the other order."""
        narrow = self._blank(size[0])
        for span in self.spans():
            band = self.rows(span)
            fitted = band if band.width == size[0] else band.resize((size[0], band.height), resample)
            paste(narrow, fitted, (0, span.start))
        return narrow if narrow.size == size else narrow.resize(size, resample)

    def whole(self) -> AnyImage:
        return self.ready or self.resized(self.size, Image.Resampling.NEAREST)

    def _blank(self, width: int) -> AnyImage:
        if isinstance(row := self.rows(slice(0, 1)), DeepImage):
            return DeepImage(np.empty((self.size[1], width, row.values.shape[-1]), np.float32))
        return Image.new("RGB", (width, self.size[1]))


def upright_bands(stored: Image.Image) -> Bands:
    """Decode the picture. Its bands are turned as its orientation asks."""
    stored.load()
    turn = orientation_of(stored)
    width, height = turned_size(stored.size, turn)

    def rows(span: slice) -> Image.Image:
        first, last = span.start, span.stop
        if turn in LAST_ROW_FIRST:
            first, last = height - last, height - first
        box = (first, 0, last, width) if turn in SIDEWAYS else (0, first, width, last)
        return turned(stored.crop(box), turn)

    return Bands((width, height), rows)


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
