"""Names for what is written about each picture, such that no two pictures share one."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lisa_models.errors import InputError
from lisa_models.pictures.finding import counted, gather_images, listed


def mirrored_pictures(
    given: Sequence[Path], output: Path, own_endings: tuple[str, ...], say: Callable[[str], None]
) -> dict[str, Path]:
    """Each picture, by its path below the deepest folder that holds all that was given.

    Pictures in `output` with one of `own_endings` are an earlier run's, and are left out.
    """
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Give --output a folder.")
    pictures = gather_images(given, say)
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in given])
    found: dict[str, Path] = {}
    drawn = []
    for picture in pictures:
        name = Path(os.path.relpath(picture, root)).as_posix()
        if name.endswith(own_endings) and picture.resolve().is_relative_to(output.resolve()):
            drawn.append(name)
        elif (first := found.setdefault(name, picture)) != picture and first.resolve() != picture.resolve():
            raise InputError(f"{first} and {picture} would share one file. Name them without `..`.")
    if drawn:
        say(f"Skipping {counted(len(drawn), 'file')} in {output} (written by lisa): {listed(drawn)}.")
    return found
