"""Opening a picture file with Pillow, and turning it upright."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from PIL import BmpImagePlugin, ExifTags, Image, ImagePalette, PngImagePlugin, UnidentifiedImageError

from lisa_models.errors import InputError
from lisa_models.pictures import tiff

MAX_ASPECT_RATIO = 1000  # resizing the short side of a thinner strip would fill the memory
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on any of a wrong type.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = [TURNS[orientation] for orientation in (5, 6, 7, 8)]


@contextmanager
def open_image(path: str | os.PathLike) -> Iterator[Any]:
    """The file's picture, not yet decoded. A failure within the block is raised with the file's name."""
    # Editors leave megabytes of history in one chunk. Pillow's limit on all chunks together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        # Given a path, Pillow would map an uncompressed TIFF into memory with its turned sides swapped.
        with open(path, "rb") as file, open_stream(file) as stored:
            yield stored
    except UnidentifiedImageError:
        raise InputError(f"cannot read {path}: {_why_unknown(path)}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on a damaged file
        cause = getattr(error, "strerror", None) or str(error)
        if cause.startswith(("unknown raw mode", "decoder error")):  # which tell a user nothing
            cause = _why_unknown(path)
        raise InputError(f"cannot read {path}: {cause}") from None


def open_stream(file: IO[bytes]) -> Any:
    stored = Image.open(file)
    if stored.format == "TIFF":
        tiff.prepare(stored)
    elif stored.format in ("BMP", "DIB") and stored.mode in ("1", "L"):
        _restore_palette(stored)
    if max(stored.size) > MAX_ASPECT_RATIO * min(stored.size):
        raise ValueError(f"one side is over {MAX_ASPECT_RATIO:,} times the other; crop it")
    return stored


def upright(stored: Image.Image) -> Image.Image:
    """Decode the picture, and turn it as its orientation asks."""
    stored.load()
    turn = turn_of(stored)
    return stored if turn is None else stored.transpose(turn)


def turn_of(stored: Image.Image) -> Image.Transpose | None:
    return None if stored.format == "TIFF" else TURNS.get(_orientation(stored))  # `load` turns a TIFF


def upright_size(path: str | os.PathLike) -> tuple[int, int]:
    """Width and height. Only a PNG is decoded, as its orientation may follow its pixels."""
    with open_image(path) as stored:
        return turned_size(stored)


def turned_size(stored: Any) -> tuple[int, int]:
    """`upright_size` of a picture that was just opened."""
    # Pillow has already swapped a TIFF's sides, unless only its XMP asks for that.
    is_swapped = stored.format == "TIFF" and ExifTags.Base.Orientation in stored.tag_v2
    return stored.size[::-1] if not is_swapped and _orientation(stored) in (5, 6, 7, 8) else stored.size


def _restore_palette(stored: Any) -> None:
    """Pillow drops a BMP's grey palette, and guesses the depth from its length, which can give noise."""
    stored.fp.seek(14 if stored.format == "BMP" else 0)
    header_size, oldest_bits, bits = struct.unpack("<I6xH2xH", stored.fp.read(16))
    bits = oldest_bits if header_size == 12 else bits
    if bits != (1 if stored.mode == "1" else 8):
        greys = (0, 255) if stored.mode == "1" else range(2**bits)
        stored.palette = ImagePalette.raw("RGB", bytes(grey for grey in greys for _ in "RGB"))
        stored._mode, layout = BmpImagePlugin.BIT2MODE[bits]
        tiff.set_raw_modes(stored, [layout])


def _orientation(stored: Image.Image) -> int:
    try:
        return stored.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers pass over damaged EXIF too
        return 1


def _why_unknown(path: str | os.PathLike) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".heic", ".heif", ".hif"):
        return "Pillow has no decoder for HEIF; convert it to JPEG or PNG"
    if suffix in (".tif", ".tiff"):
        return "it is damaged, or a kind of TIFF that Pillow lacks; save it as 8- or 16-bit grey or RGB"
    return "it is damaged, or not an image format that Pillow knows"
