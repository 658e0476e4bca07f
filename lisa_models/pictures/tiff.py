"""A TIFF's first picture, as GDAL, ImageJ and OME mean it. tifffile and imagecodecs do the decoding."""

import itertools
import logging
import math
import re
from functools import cached_property
from typing import IO, Any

import numpy as np

from lisa_models.pictures.picture import TURNS, turned_array
from lisa_models.pictures.raster import Raster

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_BYTES = 2**32  # of a page with all its bands, once decoded
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
COLOUR_BANDS = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, PALETTE: 1, CMYK: 4, YCBCR: 3, LAB: 3}
PILLOW_MODES = {CMYK: "CMYK", YCBCR: "YCbCr", LAB: "LAB"}
JPEG_COMPRESSIONS = (6, 7, 33007, 34892)  # whose decoder turns YCbCr into RGB
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2
_GDAL_COLOUR = re.compile(r'sample="(\d+)" role="colorinterp">(Red|Green|Blue)<')

# Its remarks on tags name no file, and would come again with each reading.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Tiff:
    """The header. Nothing is decoded before `raster`."""

    format = "TIFF"

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        # These two kinds would have it open the files beside this one.
        self._file = tifffile.TiffFile(file, name="picture", is_mmstack=False, is_ndtiff=False)
        page: Any = next(filter(_is_picture, self._file.pages), self._file.pages.first)
        self._page = page
        if self._file.is_dng:
            raise ValueError("it is a camera's raw file; develop it into a JPEG, PNG or TIFF")
        if page.photometric not in COLOUR_BANDS or page.dtype is None or page.dtype.kind not in "biuf":
            raise ValueError("its values are neither grey levels nor colours; save it as grey or RGB")
        self.size = self.width, self.height = page.imagewidth, page.imagelength  # as stored

    @property
    def orientation(self) -> int:
        tags = self._page.tags
        in_xmp = re.search(r"tiff:Orientation(?:=\"|>)(\d)", str(tags.valueof("XMP", "")))
        found = tags.valueof("Orientation", int(in_xmp[1]) if in_xmp else 1)
        return int(found) if found in TURNS else 1

    @property
    def n_frames(self) -> int:
        """Slices, time points and the like. Previews, masks and one picture's channels do not count."""
        stored = sum(map(_is_picture, self._file.pages))
        in_imagej = (self._file.imagej_metadata or {}).get("images", 1)  # it may list only its first page
        return max(1, stored, in_imagej) * self._page.imagedepth // len(self._channels)

    @property
    def unread_bands(self) -> int:
        bands = len(self._channels) * self._page.samplesperpixel
        return bands - len(self._colour_bands) - (self._alpha_band is not None)

    def raster(self) -> Raster:
        page, tags = self._page, self._page.tags
        planes = [self._decode(channel, page) for channel in self._channels[:3]]
        stored = turned_array(planes[0] if len(planes) == 1 else np.dstack(planes), self.orientation)
        bands, alpha = self._colour_bands, self._alpha_band
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # 5, 6 and 5 are stretched
        is_decoded_as_rgb = page.photometric == YCBCR and page.compression in JPEG_COMPRESSIONS
        raster = Raster(
            stored[..., : len(bands)] if bands == list(range(len(bands))) else stored[..., bands],
            (0, 2**bits - 1) if stored.dtype.kind == "u" and bits <= 16 else None,
            alpha=None if alpha is None else stored[..., alpha],
            premultiplied=ASSOCIATED_ALPHA in page.extrasamples,
            inverted=page.photometric == WHITE_IS_ZERO,
            nodata=float(text.replace(",", ".")) if (text := tags.valueof("GDAL_NODATA")) else None,
            valid=self._valid(),
            profile=page.iccprofile,
            palette=_palette(page.colormap) if page.photometric == PALETTE else None,
            mode=None if is_decoded_as_rgb else PILLOW_MODES.get(page.photometric),
        )
        if raster.mode and not raster.declared:
            raise ValueError(f"signed, 32-bit and floating-point {raster.mode} is not read; save it as RGB")
        return raster if raster.premultiplied else raster.with_checked_alpha()

    @cached_property
    def _channels(self) -> list[Any]:
        """A page for each. ImageJ and OME store a picture's channels as pages, among those of its stack."""
        file = self._file
        is_spread = len(set(re.findall(r'FileName="(.*?)"', file.ome_metadata or ""))) > 1
        has_series = file.is_imagej or file.is_ome or file.is_shaped
        if self._page.samplesperpixel > 1 or is_spread or not has_series:
            return [self._page]
        series = file.series[0]
        if (axis := series.axes.find("C")) < 0 or axis >= len(series.shape) - self._page.ndim:
            return [self._page]
        step = math.prod(series.shape[axis + 1 : -self._page.ndim])
        return [series[step * channel] for channel in range(series.shape[axis])]

    @property
    def _alpha_band(self) -> int | None:
        extras = self._page.extrasamples
        first = self._page.samplesperpixel - len(extras)
        kinds = (ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA)
        return next((band for band, kind in enumerate(extras, first) if kind in kinds), None)

    @property
    def _colour_bands(self) -> list[int]:
        """Several grey bands are red, green and blue: in the order that GDAL notes, or else as they come."""
        page = self._page
        noted = _GDAL_COLOUR.findall(page.tags.valueof("GDAL_METADATA", ""))
        named = {name: int(band) for band, name in noted}
        if len(named) == 3 and page.photometric in (BLACK_IS_ZERO, RGB):
            return [named[name] for name in ("Red", "Green", "Blue")]
        if page.photometric != BLACK_IS_ZERO:
            return list(range(COLOUR_BANDS[page.photometric]))
        bands = range(len(self._channels) * page.samplesperpixel)
        return [band for band in bands if band != self._alpha_band][:3]

    def _valid(self) -> np.ndarray | None:
        """From the first mask page of the picture's size, unless a further picture comes before it."""
        pages = itertools.islice(self._file.pages, self._page.index + 1, None)
        for page in itertools.takewhile(lambda page: not _is_picture(page), pages):
            mask: Any = page.keyframe
            if mask.is_mask and (mask.imagewidth, mask.imagelength) == self.size:
                return turned_array(self._decode(page, mask)[..., 0] > 0, self.orientation)
        return None

    def _decode(self, page: Any, header: Any) -> np.ndarray:
        """`(H, W, samples)`."""
        if header.nbytes > MAX_BYTES:
            raise ValueError(
                f"its bands take {header.nbytes:,} bytes, and the limit is {MAX_BYTES:,}; "
                "save the bands that matter, or cut it into parts"
            )
        # tifffile would fill in what is missing.
        if not page or max(np.add(page.dataoffsets, page.databytecounts)) > self._file.filehandle.size:
            raise ValueError("it is truncated; copy it again")
        values = page.asarray().reshape(header.shaped)[:, 0]  # planes, H, W, interleaved samples
        values = values[0] if len(values) == 1 else np.moveaxis(values[..., 0], 0, -1)
        return values.astype(np.uint8) if values.dtype == bool else values


def _is_picture(page: Any) -> bool:
    return not (page.keyframe.is_reduced or page.keyframe.is_mask)


def _palette(colours: np.ndarray) -> np.ndarray:
    """Some writers leave 8-bit colours in the 16-bit table."""
    return (colours if colours.max() < 256 else colours >> 8).T.astype(np.uint8)
