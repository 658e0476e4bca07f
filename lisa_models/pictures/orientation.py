"""Turning a picture upright, as its EXIF, XMP or TIFF tags ask."""

import struct

import numpy as np
from PIL import ExifTags, Image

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
SIDEWAYS = (5, 6, 7, 8)
LAST_ROW_FIRST, LAST_COLUMN_FIRST = (3, 4, 7, 8), (2, 3, 6, 7)  # once rows and columns are swapped


def orientation_of(image: Image.Image) -> int:
    """From 1, for upright, to 8. This decodes a PNG, as its EXIF may follow its pixels."""
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers pass over damaged EXIF too
        return 1
    return found if found in TURNS else 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def turned_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """A view."""
    values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
    return values[
        :: -1 if orientation in LAST_ROW_FIRST else 1, :: -1 if orientation in LAST_COLUMN_FIRST else 1
    ]


def turned_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in SIDEWAYS else size
