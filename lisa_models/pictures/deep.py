"""The values that a file of more than 8 bits holds. Pillow alone would cut, clip or rescale them."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from lisa_models.pictures import tiff
from lisa_models.pictures.bands import upright_bands
from lisa_models.pictures.opening import open_stream

SIXTEEN_BITS = (0, 2**16 - 1)


@dataclass(frozen=True)
class DeepPixels:
    values: np.ndarray  # upright: (H, W) or (H, W, 3)
    declared: tuple[int, int] | None  # signed, 32-bit and floating-point pixels have no usual black and white
    alpha: np.ndarray | None = None  # 8 bits
    inverted: bool = False
    lacks_low_bytes: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.values.shape[1], self.values.shape[0]

    def measured(self) -> np.ndarray:
        """The values but for NaN, infinities, and the ±3.4e38 with which maps mark missing data."""
        values = self.values.ravel()
        if values.dtype.kind != "f":
            return values
        known = (values > -1e30) & (values < 1e30)
        return values if known.all() else values[known]


def deep_pixels(stored: ImageFile) -> DeepPixels | None:
    """`None` for a picture of at most 8 bits, which is then still undecoded."""
    if stored.format in READERS:
        return READERS[stored.format](stored)
    if stored.mode.startswith(("I", "F")):
        raise ValueError(f"{stored.format} is read up to 8 bits only; save it as PNG or TIFF")
    return None


def _from_png(stored: ImageFile) -> DeepPixels | None:
    (layout,) = tiff.raw_modes(stored)
    if ";16" not in layout:
        if layout in ("L;2", "L;4") and "transparency" in stored.info:
            top = 2 ** int(layout[-1]) - 1  # Pillow stretches the pixels, and not their transparent value
            stored.info["transparency"] = (stored.info["transparency"] & top) * 255 // top
        return None
    if layout == "LA;16B":
        tiff.set_raw_modes(stored, ["RGBA"])  # its four bytes, as they are
        grey_and_alpha = upright_bands(stored).array()
        return DeepPixels(grey_and_alpha.view(">u2")[..., 0], SIXTEEN_BITS, grey_and_alpha[..., 2])
    values, alpha = (upright_bands(stored).array(), None) if layout == "I;16B" else _colour(stored)
    if (key := stored.info.get("transparency")) is not None:
        alpha = np.where(np.atleast_3d(values != key).any(-1), 255, 0).astype(np.uint8)
    return DeepPixels(values, SIXTEEN_BITS, alpha)


def _from_tiff(stored: TiffImageFile) -> DeepPixels | None:
    bits, kind = tiff.bits(stored), tiff.sample_format(stored)
    if (bits <= 8 and kind == tiff.UNSIGNED) or stored.mode == "CMYK":  # ink has no range to choose
        return None
    if stored.mode in ("RGB", "RGBA"):
        if stored.use_load_libtiff and tiff.has_planes(stored):  # high bytes, whatever Pillow is asked for
            high = upright_bands(stored).converted(lambda band: band.convert("RGBA")).array()
            return DeepPixels(
                high[..., :3] * np.uint16(257), SIXTEEN_BITS, high[..., 3], lacks_low_bytes=True
            )
        values, alpha = _colour(stored)
        return DeepPixels(values, SIXTEEN_BITS, alpha)
    values = upright_bands(stored).array()
    if (bits, kind) == (8, tiff.SIGNED):
        values = values.view(np.int8)
    elif (bits, kind) == (32, tiff.UNSIGNED):
        values = values.view(np.uint32)
    declared = (0, 2**bits - 1) if kind == tiff.UNSIGNED and bits <= 16 else None
    return DeepPixels(values, declared, inverted=tiff.is_inverted(stored))


def _from_netpbm(stored: Any) -> DeepPixels | None:
    if stored.mode == "F":
        return DeepPixels(np.asarray(stored), None)
    decoder, _, start, arguments = stored.tile[0]
    top = arguments[-1] if isinstance(arguments, tuple) else 65535 if stored.mode == "I" else 255
    if top <= 255 or stored.mode not in ("I", "RGB"):
        return None
    # Under the header of a full-range grey picture, Pillow leaves the values as they are.
    (width, height), bands = stored.size, len(stored.getbands())
    header = f"{'P2' if decoder == 'ppm_plain' else 'P5'} {width * bands} {height} 65535\n"
    stored.fp.seek(start)
    values = np.asarray(Image.open(io.BytesIO(header.encode() + stored.fp.read())))
    return DeepPixels(values if bands == 1 else values.reshape(height, width, bands), (0, top))


def _from_jpeg2000(stored: Any) -> DeepPixels | None:
    stored.fp.seek(0)
    content = stored.fp.read()
    signed, depth = divmod(content[content.index(b"\xff\x4f\xff\x51") + 42], 128)  # Ssiz, in the SIZ marker
    if (bits := depth + 1) <= 8:
        return None
    if stored.mode != "I;16" or bits > 16:  # Pillow rounds them to 8 bits, and the brightest wrap to black
        raise ValueError(f"Pillow cannot decode this {bits}-bit JPEG 2000 in full; save it as PNG or TIFF")
    values = upright_bands(stored).array() >> (16 - bits)
    if signed:
        return DeepPixels(values.astype(np.int32) - 2**depth, None)
    return DeepPixels(values, (0, 2**bits - 1))


def _colour(stored: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    file, layouts = stored.fp, tiff.raw_modes(stored)
    premultiplied = layouts[0].startswith("RGBa")
    layouts = [layout.replace("RGBa", "RGBA") for layout in layouts]
    tiff.set_raw_modes(stored, layouts)
    values = upright_bands(stored).array(np.uint16)
    alpha = values[..., 3].astype(np.uint8) if values.shape[-1] == 4 else None
    values <<= 8
    again = open_stream(file)
    tiff.set_raw_modes(again, [layout[:-1] + ("L" if layout[-1] == "B" else "B") for layout in layouts])
    low = upright_bands(again)
    for span in low.spans():
        band = values[span]
        band |= np.asarray(low.rows(span))
        if premultiplied:
            band[..., :3] = (band[..., :3] * (65535 / band[..., 3:].clip(1))).round().clip(0, 65535)
    return values[..., :3], alpha


READERS: dict[str, Callable[[Any], DeepPixels | None]] = {
    "PNG": _from_png,
    "TIFF": _from_tiff,
    "PPM": _from_netpbm,
    "JPEG2000": _from_jpeg2000,
}
