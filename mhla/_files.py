"""Reading `.npz` files without pickle, and writing files atomically."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ._data import Dataset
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
    path: str | os.PathLike, required: Sequence[str], optional: Sequence[str] = ()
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
    return arrays


def read_dataset(path: Path, *, labelled: bool) -> tuple[Dataset, np.ndarray | None]:
    """`X`, cut to `lengths` where the file has them, and `y` if asked for."""
    arrays = read_arrays(path, ["X", "y"] if labelled else ["X"], optional=["lengths"])
    X, lengths = arrays["X"], arrays.get("lengths")
    if lengths is None or X.ndim != 3:
        return X, arrays.get("y")
    if lengths.shape != X.shape[:1] or lengths.dtype.kind not in "iuf":
        raise InputError(
            f"lengths must be {len(X)} integers, one a sequence, "
            f"but it has shape {lengths.shape} and type {lengths.dtype}"
        )
    if len(wrong := np.flatnonzero(~np.isin(lengths, np.arange(1, X.shape[1] + 1)))):
        raise InputError(
            f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, but must be a whole number from 1 to {X.shape[1]}"
        )
    return [tokens[: int(length)] for tokens, length in zip(X, lengths, strict=True)], arrays.get("y")
