"""The TIFF layouts that Pillow would decode wrongly without a word, put right or refused."""

from typing import Any

from PIL import TiffImagePlugin as tags
from PIL.TiffImagePlugin import TiffImageFile

NEW_SUBFILE_TYPE, DNG_VERSION = 254, 50706
PREVIEW_OR_MASK = 0b101  # bits of NEW_SUBFILE_TYPE
WHITE_IS_ZERO, YCBCR = 0, 6  # photometric interpretations
UNSIGNED, SIGNED = 1, 2  # sample formats
# libtiff hands over samples in this machine's byte order, and Pillow would swap these once more.
NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def prepare(stored: Any) -> None:
    """Go to the first real page, and correct Pillow's plan for decoding it."""
    if DNG_VERSION in stored.tag_v2:
        raise ValueError("it is a camera's raw file; develop it into a JPEG, PNG or TIFF")
    if _is_preview(stored):
        stored.seek(next(iter(pages(stored)), 0))
    found = stored.tag_v2
    if found.get(tags.PLANAR_CONFIGURATION) == 2 and found.get(tags.SAMPLESPERPIXEL, 1) == 1:
        # For planes, Pillow forgets depth, byte order and inversion. One plane is the usual layout.
        found[tags.PLANAR_CONFIGURATION] = 1
        stored._setup()
    if stored.use_load_libtiff:
        set_raw_modes(stored, [NATIVE_ORDER.get(mode, mode) for mode in raw_modes(stored)])
    elif "a" in raw_modes(stored):
        raise ValueError("Pillow cannot decode a plane of premultiplied alpha; save it interleaved")
    elif has_planes(stored) and bits(stored) == 16:
        stored.tile = [tile for tile in stored.tile if tile.args[0].isalpha()]  # not infrared and the like
        order = "L" if found.prefix == tags.II else "B"
        set_raw_modes(stored, [f"{band};16{order}" for band in raw_modes(stored)])
    elif _is_subsampled(stored):
        raise ValueError("Pillow cannot decode uncompressed, subsampled YCbCr; save it as RGB")
    if stored.mode in ("P", "PA") and max(colours := found[tags.COLORMAP]) < 256:
        stored.palette.palette = bytes(colours)  # some writers leave 8-bit colours in the 16-bit table


def pages(stored: TiffImageFile) -> list[int]:
    """The frames that are pictures in their own right. This moves `stored` to its last frame."""
    found = []
    for frame in range(stored.n_frames):
        stored.seek(frame)
        if not _is_preview(stored):
            found.append(frame)
    return found


def bits(stored: TiffImageFile) -> int:
    return stored.tag_v2.get(tags.BITSPERSAMPLE, (1,))[0]


def sample_format(stored: TiffImageFile) -> int:
    return stored.tag_v2.get(tags.SAMPLEFORMAT, (UNSIGNED,))[0]


def has_planes(stored: TiffImageFile) -> bool:
    return stored.tag_v2.get(tags.PLANAR_CONFIGURATION) == 2


def other_channels(stored: TiffImageFile) -> int:
    """Those that are neither colour nor alpha, such as infrared or a second stain."""
    return stored.tag_v2.get(tags.EXTRASAMPLES, ()).count(0)


def is_inverted(stored: TiffImageFile) -> bool:
    return stored.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO


def raw_modes(stored: Any) -> list[str]:
    """Pillow's names for how each tile's bytes are laid out. A PNG has one tile."""
    return [tile.args if isinstance(tile.args, str) else tile.args[0] for tile in stored.tile]


def set_raw_modes(stored: Any, modes: list[str]) -> None:
    stored.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile, mode in zip(stored.tile, modes, strict=True)
    ]


def _is_subsampled(stored: TiffImageFile) -> bool:
    is_ycbcr = stored.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == YCBCR and stored.mode != "L"
    return is_ycbcr and stored.tag_v2.get(tags.YCBCRSUBSAMPLING, (2, 2)) != (1, 1)


def _is_preview(stored: TiffImageFile) -> bool:
    return bool(stored.tag_v2.get(NEW_SUBFILE_TYPE, 0) & PREVIEW_OR_MASK)
