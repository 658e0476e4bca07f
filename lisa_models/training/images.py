"""Finding image files and reading them as a viewer would show them."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.utils import natural_key

from lisa_models.errors import InputError
from lisa_models.training.run_folder import CURVES_FILE, SETTINGS_FILE

# Pillow cannot read HEIC. It is listed so that a phone's photos are reported, not silently left out.
EXTENSIONS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
}
MAX_ASPECT_RATIO = 1000  # resizing the short side of a thinner strip would fill the memory


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image_name(name: str) -> bool:
    return not is_hidden(name) and os.path.splitext(name)[1].lower() in EXTENSIONS


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """timm's order, in which 2 comes before 10."""
    return sorted(paths, key=lambda path: (natural_key(str(path)), path))


def find_images(folder: Path) -> list[Path]:
    """The images at any depth under `folder`, without hidden files and the plots of training runs."""

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, subfolders, names in os.walk(folder, onerror=fail, followlinks=True):
        place = os.path.realpath(parent)
        is_run = SETTINGS_FILE in names and CURVES_FILE in names
        if is_run or place in visited:  # links can form a cycle
            subfolders.clear()
            continue
        visited.add(place)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        found += [Path(parent, name) for name in names if is_image_name(name)]
    return in_natural_order(found)


def gather_images(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the images under the folders named."""
    found = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name image files, or folders that hold some.")
        images = find_images(path) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path} holds no images. Name image files, or folders that hold some.")
        found += images
    return found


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
