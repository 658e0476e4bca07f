"""Links by which one picture would get two labels, or be both trained on and scored."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from lisa_models.errors import InputError
from lisa_models.pictures.finding import Say, counted

ImagesByClass = Mapping[str, Sequence[Path]]


def check_links(train: ImagesByClass, val: ImagesByClass, say: Say) -> None:
    """Refuse a folder in two classes. Single files only warn, as stores link equal files to one copy."""
    real_folder = functools.cache(Path.resolve)
    folders: dict[Path, tuple[str, Path]] = {}
    files: dict[Path, tuple[str, Path, bool]] = {}
    two_labels, leaked = [], []
    for held_out, split in ((False, train), (True, val)):
        for name, path in ((name, path) for name, paths in split.items() for path in paths):
            place = real_folder(path.parent)
            first_name, first = folders.setdefault(place, (name, path.parent))
            if first_name != name:
                raise InputError(
                    f"{first} and {path.parent} are one folder, so its images would be both "
                    f"{first_name!r} and {name!r}. Remove the link that joins them."
                )
            real = path.resolve() if path.is_symlink() and path.exists() else place / path.name
            first_name, first, first_held_out = files.setdefault(real, (name, path, held_out))
            if first_name != name:
                two_labels.append((first, path))
            elif first_held_out != held_out:
                leaked.append((first, path))
    for pairs, fault in ((two_labels, "in two classes"), (leaked, "in both training and validation")):
        if pairs:
            first, second = pairs[0]
            say(f"Warning: links put {counted(len(pairs), 'image')} {fault}, such as {first} and {second}.")
