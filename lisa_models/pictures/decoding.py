"""The values of the files that Pillow alone would cut to 8 bits, clip or misread."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from lisa_models.pictures.bands import upright_bands
from lisa_models.pictures.orientation import orientation_of, turned_array
from lisa_models.pictures.raster import SIXTEEN_BITS, Raster
from lisa_models.pictures.tiff import Tiff


def raster_of(stored: Any) -> Raster | None:
    """`None` for a picture that Pillow reads as it is meant, which is then still undecoded."""
    if stored.format in DECODERS:
        return DECODERS[stored.format](stored)
    if stored.mode.startswith(("I", "F")):
        raise ValueError(f"{stored.format} is read up to 8 bits only; save it as PNG or TIFF")
    return None


def _from_png(stored: Any) -> Raster | None:
    bits, key = _content(stored, 25)[24], stored.info.get("transparency")
    if bits < 16:
        if stored.mode == "L" and bits < 8 and key is not None:
            top = 2**bits - 1  # Pillow stretches the pixels, and not their transparent value
            stored.info["transparency"] = (key & top) * 255 // top
        return None
    is_plain_grey = stored.mode == "I;16" and key is None
    values = upright_bands(stored).array() if is_plain_grey else _decoded(stored, "png_decode")
    raster, alpha = _split(stored, values, SIXTEEN_BITS)
    return replace(raster, alpha=alpha)


def _from_jpeg2000(stored: Any) -> Raster | None:
    content = _content(stored)
    signed, depth = divmod(content[content.index(b"\xff\x4f\xff\x51") + 42], 128)  # Ssiz, in the SIZ marker
    if (bits := depth + 1) <= 8 and stored.mode not in ("LA", "RGBA"):
        return None
    declared = None if signed or bits > 16 else (0, 2**bits - 1)
    raster, last = _split(stored, _decoded(stored, "jpeg2k_decode"), declared)
    return raster if last is None else raster.with_alpha_if_mask(last)


def _from_avif(stored: Any) -> Raster | None:
    content = _content(stored)
    flags = content[content.index(b"av1C") + 6]
    if not flags & 0x40:  # high_bitdepth, which twelve_bit follows
        return None
    top = 2 ** (12 if flags & 0x20 else 10) - 1
    raster, alpha = _split(stored, _decoded(stored, "avif_decode", index=0), (0, top))
    return replace(raster, alpha=alpha, opaque=top)


def _from_netpbm(stored: Any) -> Raster | None:
    if stored.mode == "F":
        return Raster(np.atleast_3d(np.asarray(stored)), None)
    decoder, _, start, arguments = stored.tile[0]
    top = arguments[-1] if isinstance(arguments, tuple) else 65535 if stored.mode == "I" else 255
    if top <= 255 or stored.mode not in ("I", "RGB"):
        return None
    # Under the header of a full-range grey picture, Pillow leaves the values as they are.
    (width, height), bands = stored.size, len(stored.getbands())
    header = f"{'P2' if decoder == 'ppm_plain' else 'P5'} {width * bands} {height} 65535\n"
    values = np.asarray(Image.open(io.BytesIO(header.encode() + _content(stored)[start:])))
    return Raster(values.reshape(height, width, bands), (0, top))


def _content(stored: Any, length: int = -1) -> bytes:
    stored.fp.seek(0)
    return stored.fp.read(length)


def _decoded(stored: Any, decoder: str, **options: int) -> np.ndarray:
    import imagecodecs

    values = getattr(imagecodecs, decoder)(_content(stored), **options)
    return turned_array(np.atleast_3d(values), orientation_of(stored))


def _split(
    stored: Any, values: np.ndarray, declared: tuple[int, int] | None
) -> tuple[Raster, np.ndarray | None]:
    """Grey or RGB, and any band that follows."""
    colours = 1 if values.shape[-1] < 3 else 3
    raster = Raster(values[..., :colours], declared, profile=stored.info.get("icc_profile"))
    return raster, values[..., colours] if values.shape[-1] > colours else None


DECODERS: dict[str, Callable[[Any], Raster | None]] = {
    "PNG": _from_png,
    "TIFF": Tiff.raster,
    "PPM": _from_netpbm,
    "JPEG2000": _from_jpeg2000,
    "AVIF": _from_avif,
}
