"""Finding picture files."""

import os
from collections.abc import Iterable
from pathlib import Path

from timm.utils import natural_key

from lisa_models.errors import InputError
from lisa_models.files import CURVES_FILE, SETTINGS_FILE

# Pillow cannot read HEIC. It is listed so that a phone's photos are reported, not silently left out.
EXTENSIONS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
}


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
