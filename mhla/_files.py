"""Reading `.npz` files without pickle, and writing files atomically."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .errors import InputError


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_arrays(
    path: str | os.PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    on_unread: Callable[[str], None] | None = None,
) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not a complete .npz file; write it with numpy.savez")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                present = archive.files
                arrays = {name: archive[name] for name in (*required, *optional) if name in present}
        except (zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged ({error}); copy or write it again") from None
        except ValueError as error:
            raise InputError(
                f"cannot read {path}: {error}. Store plain numeric arrays; "
                "pad sequences of different lengths and add an array named lengths"
            ) from None
    for name in required:
        if name not in arrays:
            raise InputError(
                f"{path} has no array named {name}; it holds {present}. "
                f"Check that it is the right file, or write it with numpy.savez(path, {name}=...)"
            )
    if on_unread:
        for name in present:
            if name not in arrays:
                on_unread(name)
    return arrays
