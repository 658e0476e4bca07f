"""The values that a file stores, and what its header says they mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from lisa_models.pictures.picture import DeepImage, deep_to_srgb, to_rgb
from lisa_models.pictures.pixel_range import Extent, to_levels, to_shares

EIGHT_BITS, SIXTEEN_BITS = (0, 2**8 - 1), (0, 2**16 - 1)
BLOCK_PIXELS = 2**21
LARGEST_MEASUREMENT = 1e30  # maps mark missing data with ±3.4e38, often without saying so


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # upright: (H, W, bands)
    declared: tuple[int, int] | None  # signed, 32-bit and floating-point pixels have no usual black and white
    alpha: np.ndarray | None = None  # (H, W)
    opaque: float | None = None  # alpha's value where nothing shows through, if not the depth's top
    premultiplied: bool = False
    inverted: bool = False
    nodata: float | None = None
    valid: np.ndarray | None = None  # (H, W), where GDAL marks missing data by a mask and not by a value
    profile: bytes | None = None
    palette: np.ndarray | None = None  # (entries, 3) in 8 bits
    mode: str | None = None  # Pillow's, for bands that are neither grey nor red, green and blue
    skips_alpha: bool = False  # whether a band that the file calls alpha was found to be none

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def is_deep(self) -> bool:
        """Whether a pixel range applies. Inks and a palette's entries have none to choose."""
        return self.palette is None and not self.mode and (not self.declared or self.declared[1] > 255)

    def with_checked_alpha(self) -> "Raster":
        """GDAL calls any fourth band alpha, infrared too. A true one is mostly opaque where it is not clear.

        Opaque is the depth's top, 1 in floating point, or 255, which GDAL also writes in deeper files.
        """
        if (band := self.alpha) is None:
            return self
        shown, top = np.count_nonzero(band), band.max().item()
        tops = {255, 1 if band.dtype.kind == "f" else (self.declared or (0, np.iinfo(band.dtype).max))[1]}
        if not shown or (top in tops and 2 * np.count_nonzero(band == top) > shown):
            return replace(self, opaque=top or 1)
        return replace(self, alpha=None, skips_alpha=True)

    def rows(self, span: slice, pixel_range: Sequence[float]) -> Image.Image:
        """In 8-bit RGB."""
        if self.palette is not None:
            levels = self.palette[self.values[span, :, 0]]
        else:
            levels = self._shown(to_levels(self._straight(span), pixel_range), span, 255)
        mode = self.mode or ("L" if levels.shape[-1] == 1 else "RGB")
        image = Image.frombytes(mode, levels.shape[1::-1], levels.tobytes())
        if self.alpha is not None:
            image = image if mode in ("L", "RGB") else image.convert("RGB")
            image.putalpha(Image.fromarray((255 * self._opacity(span)[..., 0]).round().astype(np.uint8)))
        image.info["icc_profile"] = self.profile
        image = to_rgb(image)
        if self.valid is not None:
            image.paste("black", mask=Image.fromarray(~self.valid[span]))
        return image

    def deep_rows(self, span: slice, pixel_range: Sequence[float]) -> DeepImage:
        shares = self._shown(to_shares(self._straight(span), pixel_range), span, 1)
        shares = deep_to_srgb(shares, self.profile)
        if self.alpha is not None:
            shares = 1 - (1 - shares) * self._opacity(span)
        if self.valid is not None:
            shares = shares * self.valid[span, :, None]
        return DeepImage(255 * shares)

    def extent(self) -> Extent | None:
        """Of the measured values, if any. Sensors mark failed pixels with the ends of their depth."""
        low, high, shared_high, zeros = math.inf, -math.inf, -math.inf, 0
        step = max(1, BLOCK_PIXELS // self.size[0])
        for rows in (slice(top, top + step) for top in range(0, self.size[1], step)):
            values, measured = self.values[rows], self.measured(rows)
            if self.declared:
                zeros += int(np.count_nonzero(measured & (values == 0)))
                measured &= (values > 0) & (values < self.declared[1])
            if (found := values[measured]).size:
                low, high = min(low, found.min().item()), max(high, found.max().item())
                pairs = np.minimum(values[:, 1:], values[:, :-1])[measured[:, 1:] & measured[:, :-1]]
                shared_high = max(shared_high, pairs.max().item() if pairs.size else -math.inf)
        if low > high:
            return None
        is_black = zeros and (low <= high - low or 2 * zeros > self.values.size)  # and no marker
        return Extent(0 if is_black else low, high, shared_high if shared_high >= low else high)

    def measured(self, rows: slice) -> np.ndarray:
        """Where those rows hold a value that is shown and not marked as missing."""
        values = self.values[rows]
        known = ~self._is_nodata(values)
        if values.dtype.kind == "f":
            known &= np.abs(values) < np.float32(LARGEST_MEASUREMENT)
        if self.valid is not None:
            known &= self.valid[rows, :, None]
        return known if self.alpha is None else known & (self.alpha[rows, :, None] > 0)

    def _is_nodata(self, values: np.ndarray) -> np.ndarray:
        if self.nodata is None or not self.is_deep:
            return np.zeros(values.shape, bool)
        with np.errstate(over="ignore"):  # the marker may be past the type's range
            return values == self.nodata

    def _opacity(self, span: slice) -> np.ndarray:
        assert self.alpha is not None
        return to_shares(self.alpha[span, :, None], (0, self.opaque or (self.declared or (0, 1))[1]))

    def _straight(self, span: slice) -> np.ndarray:
        values = self.values[span]
        if not self.premultiplied:
            return values
        straight = values / self._opacity(span).clip(1e-6).astype(float)
        return straight if values.dtype.kind == "f" else straight.round().astype(np.int64)

    def _shown(self, levels: np.ndarray, span: slice, white: int) -> np.ndarray:
        if self.inverted:
            levels = white - levels
        if self.nodata is not None:
            levels = np.where(self._is_nodata(self.values[span]), 0, levels)
        return np.pad(levels, ((0, 0), (0, 0), (0, 1))) if levels.shape[-1] == 2 else levels
