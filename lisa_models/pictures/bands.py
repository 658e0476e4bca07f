"""A decoded picture, handled a band of rows at a time, so that no step needs a copy of the whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from lisa_models.pictures.opening import SIDEWAYS, turn_of

BAND_PIXELS = 2**21
_Turn = Image.Transpose
_FROM_THE_END = (_Turn.FLIP_TOP_BOTTOM, _Turn.ROTATE_180, _Turn.ROTATE_90, _Turn.TRANSVERSE)


@dataclass(frozen=True)
class Bands:
    size: tuple[int, int]  # width and height
    rows: Callable[[slice], Image.Image]
    ready: Image.Image | None = None  # the whole, if it is at hand

    def spans(self) -> Iterator[slice]:
        width, height = self.size
        step = max(1, BAND_PIXELS // width)
        return (slice(top, min(top + step, height)) for top in range(0, height, step))

    def converted(self, convert: Callable[[Image.Image], Image.Image]) -> "Bands":
        return Bands(self.size, lambda span: convert(self.rows(span)))

    def resized(self, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
        """Of RGB bands: Pillow's own two passes, though it may take them in the other order."""
        narrow = Image.new("RGB", (size[0], self.size[1]))
        for span in self.spans():
            band = self.rows(span)
            narrow.paste(band.resize((size[0], band.height), resample), (0, span.start))
        return narrow if narrow.size == size else narrow.resize(size, resample)

    def whole(self) -> Image.Image:
        return self.ready or self.resized(self.size, Image.Resampling.NEAREST)

    def array(self, dtype: type | None = None) -> np.ndarray:
        row = np.asarray(self.rows(slice(0, 1)))
        values = np.empty((self.size[1], *row.shape[1:]), dtype or row.dtype)
        for span in self.spans():
            values[span] = np.asarray(self.rows(span))
        return values


def upright_bands(stored: ImageFile) -> Bands:
    """Decode the picture. Its bands are turned as its orientation asks."""
    stored.load()
    turn = turn_of(stored)
    width, height = stored.size[::-1] if turn in SIDEWAYS else stored.size

    def rows(span: slice) -> Image.Image:
        first, last = span.start, span.stop
        if turn in _FROM_THE_END:
            first, last = height - last, height - first
        band = stored.crop((first, 0, last, width) if turn in SIDEWAYS else (0, first, width, last))
        return band if turn is None else band.transpose(turn)

    return Bands((width, height), rows)
