"""A decoded picture, handled a band of rows at a time, so that no step needs a copy of the whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lisa_models.pictures.orientation import LAST_ROW_FIRST, SIDEWAYS, orientation_of, turned, turned_size
from lisa_models.pictures.picture import AnyImage, DeepImage, paste

BAND_PIXELS = 2**21


@dataclass(frozen=True)
class Bands:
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

    def array(self) -> np.ndarray:
        """`(H, W, bands)`."""
        row = np.atleast_3d(np.asarray(self.rows(slice(0, 1))))
        values = np.empty((self.size[1], *row.shape[1:]), row.dtype)
        for span in self.spans():
            values[span] = np.atleast_3d(np.asarray(self.rows(span)))
        return values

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
