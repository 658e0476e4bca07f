"""Reading a picture as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lisa_models.errors import InputError

MAX_ASPECT_RATIO = 1000  # resizing the short side of a thinner strip would fill the memory


def read_image(path: Path, short_side: int | None = None) -> Image.Image:
    """An upright RGB image, with white behind any transparency. A larger one is shrunk to `short_side`."""
    try:
        with Image.open(path) as stored:
            if max(stored.size) > MAX_ASPECT_RATIO * min(stored.size):
                raise ValueError(f"one side is over {MAX_ASPECT_RATIO:,} times the other; crop it")
            if short_side:
                stored.draft(None, (short_side, short_side))  # JPEG can skip the detail while decoding
            image = _to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        raise InputError(f"cannot read {path}: not an image format that Pillow knows") from None
    except Exception as error:  # Pillow's decoders raise many types on a damaged file
        raise InputError(f"cannot read {path}: {error}") from None
    if short_side and min(image.size) > short_side:
        width, height = (round(side * short_side / min(image.size)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
