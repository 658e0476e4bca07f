"""Opening a picture file: what its header tells, and the values that Pillow alone would misread."""

import io
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from lisa_models.errors import InputError
from lisa_models.pictures.picture import TURNS, turned, turned_array, turned_size
from lisa_models.pictures.raster import SIXTEEN_BITS, Raster
from lisa_models.pictures.tiff import SIGNATURES, Tiff

MAX_PIXELS = 2**29
MAX_ASPECT_RATIO = 1000  # resizing the short side of a thinner strip would fill the memory


@contextmanager
def open_image(path: str | os.PathLike) -> Iterator[Any]:
    """A `Tiff` or a Pillow image, not yet decoded. A failure in the block gets the file's name."""
    # Editors leave megabytes of history in one chunk. Pillow's limit on all chunks together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with open(path, "rb") as file, _open(file if file.seekable() else io.BytesIO(file.read())) as stored:
            _check_size(*stored.size)
            is_grey_bmp = stored.format in ("BMP", "DIB") and stored.mode in ("1", "L")
            yield _with_palette(stored) if is_grey_bmp else stored
    except MemoryError:
        raise
    except Exception as error:  # the decoders raise many types on a damaged file
        raise InputError(f"cannot read {path}: {_cause(error, path)}") from None


def raster_of(stored: Any) -> Raster | None:
    """`None` for a picture that Pillow reads as it is meant, which is then still undecoded."""
    if stored.format in DECODERS:
        return DECODERS[stored.format](stored)
    if stored.mode.startswith(("I", "F")):
        raise ValueError(f"{stored.format} is read up to 8 bits only; save it as PNG or TIFF")
    return None


def upright(stored: Image.Image) -> Image.Image:
    """Decode the picture, and turn it as its orientation asks."""
    stored.load()
    return stored if stored.format == "TIFF" else turned(stored, orientation(stored))  # `load` turns those


def orientation(stored: Any, from_header: bool = False) -> int:
    """From 1, for upright, to 8. Unless `from_header`, a PNG is decoded, as its EXIF may come last."""
    if isinstance(stored, Tiff):
        return stored.orientation
    if from_header and stored.format == "PNG" and "exif" not in stored.info:
        return 1
    try:
        found = stored.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers pass over damaged EXIF too
        return 1
    return found if found in TURNS else 1


def upright_size(path: str | os.PathLike, from_header: bool = False) -> tuple[int, int]:
    """Width and height."""
    with open_image(path) as stored:
        return turned_size(stored.size, orientation(stored, from_header))


def page_count(stored: Any) -> int:
    if stored.format in ("MPO", "PSD"):  # a phone's previews, and the layers of the picture
        return 1
    return getattr(stored, "n_frames", 1)


def _open(file: IO[bytes]) -> Any:
    """`Image.open` has a lower limit on pixels, which is a setting of the whole process."""
    start = file.read(8)
    file.seek(0)
    if start.startswith(SIGNATURES):
        return nullcontext(Tiff(file))
    if start.startswith(b"\xff\xd8\xff"):
        return JpegImagePlugin.jpeg_factory(file)
    if start.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile(file)
    if start.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")):
        return Jpeg2KImagePlugin.Jpeg2KImageFile(file)
    return Image.open(file)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"it has {width * height:,} pixels, and the limit is {MAX_PIXELS:,}; cut it into smaller pictures"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"one side is over {MAX_ASPECT_RATIO:,} times the other; crop it")


def _with_palette(stored: Any) -> Image.Image:
    """Pillow drops a BMP's grey palette, and guesses the depth from its length, which can give noise."""
    start = 14 if stored.format == "BMP" else 0
    header_size, oldest_bits, bits = struct.unpack_from("<I6xH2xH", _content(stored, 30), start)
    if (oldest_bits if header_size == 12 else bits) == (1 if stored.mode == "1" else 8):
        return stored
    content = bytearray(_content(stored))
    content[start + header_size] = 1  # with a trace of blue in its black, the palette is kept
    image = Image.open(io.BytesIO(content))
    image.putpalette([0, 0, 0, *(image.getpalette() or [])[3:]])
    return image


def _cause(error: Exception, path: str | os.PathLike) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it exceeds Pillow's limit for this format. TIFF, PNG and JPEG may have {MAX_PIXELS:,} pixels"
    if os.path.splitext(path)[1].lower() in (".heic", ".heif", ".hif") and isinstance(error, OSError):
        return error.strerror or "Pillow has no decoder for HEIF; convert it to JPEG or PNG"
    if "J2K" in str(error) or "JP2" in str(error):
        return "it is damaged, or a JPEG 2000 of over four bands; save it as TIFF"
    if isinstance(error, UnidentifiedImageError | SyntaxError):
        return "it is damaged, or not an image format that Pillow knows"
    if type(error) is ValueError or isinstance(error, OSError):
        return getattr(error, "strerror", None) or str(error)
    return f"it is damaged, or in a layout that is not read ({error}); save it again as grey or RGB"


def _from_png(stored: Any) -> Raster | None:
    bits, key = _content(stored, 25)[24], stored.info.get("transparency")
    if bits < 16:
        if stored.mode == "L" and bits < 8 and key is not None:
            top = 2**bits - 1  # Pillow stretches the pixels, and not their transparent value
            stored.info["transparency"] = (key & top) * 255 // top
        return None
    return _decoded(stored, "png_decode", SIXTEEN_BITS)


def _from_jpeg2000(stored: Any) -> Raster | None:
    content = _content(stored)
    signed, depth = divmod(content[content.index(b"\xff\x4f\xff\x51") + 42], 128)  # Ssiz, in the SIZ marker
    if (bits := depth + 1) <= 8 and stored.mode not in ("LA", "RGBA"):
        return None
    declared = None if signed or bits > 16 else (0, 2**bits - 1)
    return _decoded(stored, "jpeg2k_decode", declared).with_checked_alpha()


def _from_avif(stored: Any) -> Raster | None:
    content = _content(stored)
    flags = content[content.index(b"av1C") + 6]
    if not flags & 0x40:  # high_bitdepth, which twelve_bit follows
        return None
    return _decoded(stored, "avif_decode", (0, 2 ** (12 if flags & 0x20 else 10) - 1), index=0)


def _from_netpbm(stored: Any) -> Raster | None:
    if stored.mode == "F":
        return Raster(np.atleast_3d(np.asarray(stored)), None)
    if stored.mode not in ("I", "RGB"):
        return None
    found = re.match(rb"P(\d)(?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}\s", _content(stored, 2**16))
    if not found:
        raise ValueError("its header is damaged; save it again")
    if (top := int(found[2])) <= 255:
        return None
    # Under the header of a full-range grey picture, Pillow leaves the values as they are.
    (width, height), bands = stored.size, len(stored.getbands())
    header = f"{'P2' if found[1] in b'23' else 'P5'} {width * bands} {height} 65535\n"
    values = np.asarray(Image.open(io.BytesIO(header.encode() + _content(stored)[found.end() :])))
    return Raster(values.reshape(height, width, bands), (0, top))


def _content(stored: Any, length: int = -1) -> bytes:
    stored.fp.seek(0)
    return stored.fp.read(length)


def _decoded(stored: Any, decoder: str, declared: tuple[int, int] | None, **options: int) -> Raster:
    """Grey or RGB, with any band that follows as alpha."""
    import imagecodecs

    values = np.atleast_3d(getattr(imagecodecs, decoder)(_content(stored), **options))
    values = turned_array(values, orientation(stored))
    colours = 1 if values.shape[-1] < 3 else 3
    alpha = values[..., colours] if values.shape[-1] > colours else None
    return Raster(values[..., :colours], declared, alpha, profile=stored.info.get("icc_profile"))


DECODERS: dict[str, Callable[[Any], Raster | None]] = {
    "PNG": _from_png,
    "TIFF": Tiff.raster,
    "PPM": _from_netpbm,
    "JPEG2000": _from_jpeg2000,
    "AVIF": _from_avif,
}
