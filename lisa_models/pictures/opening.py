"""Opening a picture file, and what its header tells."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from PIL import (
    BmpImagePlugin,
    Image,
    ImagePalette,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
)

from lisa_models.errors import InputError
from lisa_models.pictures import tiff
from lisa_models.pictures.orientation import orientation_of, turned, turned_size

MAX_PIXELS = 2**29
MAX_ASPECT_RATIO = 1000  # resizing the short side of a thinner strip would fill the memory
# By a file's first bytes. `Image.open` has a lower limit, which is a setting of the whole process.
OPENERS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    tiff.SIGNATURES: lambda file: nullcontext(tiff.Tiff(file)),
    b"\xff\xd8\xff": JpegImagePlugin.jpeg_factory,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "): Jpeg2KImagePlugin.Jpeg2KImageFile,
}


@contextmanager
def open_image(path: str | os.PathLike) -> Iterator[Any]:
    """A `Tiff` or a Pillow image, not yet decoded. A failure in the block gets the file's name."""
    # Editors leave megabytes of history in one chunk. Pillow's limit on all chunks together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with open(path, "rb") as file, _open(file if file.seekable() else io.BytesIO(file.read())) as stored:
            _check_size(*stored.size)
            if stored.format in ("BMP", "DIB") and stored.mode in ("1", "L"):
                _restore_palette(stored)
            yield stored
    except MemoryError:
        raise
    except Exception as error:  # the decoders raise many types on a damaged file
        raise InputError(f"cannot read {path}: {_cause(error, path)}") from None


def upright(stored: Image.Image) -> Image.Image:
    """Decode the picture, and turn it as its orientation asks."""
    stored.load()
    return stored if stored.format == "TIFF" else turned(stored, orientation_of(stored))  # `load` turns those


def orientation(stored: Any, from_header: bool = False) -> int:
    """Unless `from_header`, a PNG is decoded, as its orientation may follow its pixels."""
    if isinstance(stored, tiff.Tiff):
        return stored.orientation
    if from_header and stored.format == "PNG" and "exif" not in stored.info:
        return 1
    return orientation_of(stored)


def upright_size(path: str | os.PathLike, from_header: bool = False) -> tuple[int, int]:
    """Width and height."""
    with open_image(path) as stored:
        return turned_size(stored.size, orientation(stored, from_header))


def page_count(stored: Any) -> int:
    if isinstance(stored, tiff.Tiff):
        return stored.pages
    if stored.format in ("MPO", "PSD"):  # a phone's previews, and the layers of the picture
        return 1
    return getattr(stored, "n_frames", 1)


def _open(file: IO[bytes]) -> Any:
    start = file.read(8)
    file.seek(0)
    return next((opener for sign, opener in OPENERS.items() if start.startswith(sign)), Image.open)(file)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"it has {width * height:,} pixels, and the limit is {MAX_PIXELS:,}; cut it into smaller pictures"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"one side is over {MAX_ASPECT_RATIO:,} times the other; crop it")


def _restore_palette(stored: Any) -> None:
    """Pillow drops a BMP's grey palette, and guesses the depth from its length, which can give noise."""
    stored.fp.seek(14 if stored.format == "BMP" else 0)
    header_size, oldest_bits, bits = struct.unpack("<I6xH2xH", stored.fp.read(16))
    bits = oldest_bits if header_size == 12 else bits
    if bits != (1 if stored.mode == "1" else 8):
        greys = (0, 255) if stored.mode == "1" else range(2**bits)
        stored.palette = ImagePalette.raw("RGB", bytes(grey for grey in greys for _ in "RGB"))
        stored._mode, layout = BmpImagePlugin.BIT2MODE[bits]
        stored.tile = [tile._replace(args=(layout, *tile.args[1:])) for tile in stored.tile]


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
