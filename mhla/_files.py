"""Reading `.npz` files of models and of sequences without pickle, and writing files atomically."""

import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from . import InputError
from ._data import Dataset

_PADDING_REMEDY = "Add each sequence's number of tokens as an array named lengths, even if X is not padded"
_LIKE_LENGTHS = re.compile("len|mask|pad", re.IGNORECASE)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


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


def array_names(path: str | os.PathLike) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile:
        raise InputError(f"{path} is not a complete .npz file; write it with numpy.savez") from None


def read_arrays(path: str | os.PathLike, *names: str) -> list[np.ndarray]:
    present = array_names(path)
    for name in names:
        if name not in present:
            raise InputError(
                f"{path} has no array named {name}; it holds {present}. "
                f"Check that it is the right file, or write it with numpy.savez(path, {name}=...)"
            )
    try:
        with np.load(path, allow_pickle=False) as archive:
            return [archive[name] for name in names]
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); copy or write it again") from None
    except ValueError as error:
        raise InputError(
            f"cannot read {path}: {error}. Store plain numeric arrays; "
            "pad sequences of different lengths and add an array named lengths"
        ) from None


def read_sequences(path: Path) -> Dataset:
    """`X`, cut to `lengths` where the file has them. Without them, it must not look padded."""
    (X,), names = read_arrays(path, "X"), array_names(path)
    if unread := [name for name in names if name not in ("X", "y", "lengths")]:
        message = f"{path} holds {unread}, which mhla does not read; it knows only X, y and lengths"
        if "lengths" not in names and any(map(_LIKE_LENGTHS.search, unread)):
            raise InputError(f"{message}. {_PADDING_REMEDY}")
        warn(message)
    if X.ndim != 3 or X.size == 0 or X.dtype.kind not in "biuf":  # refused with its cause where it is used
        return X
    if "lengths" in names:
        return _without_padding(X, *read_arrays(path, "lengths"))
    if count := np.count_nonzero(~X[:, -1].any(axis=1)):
        raise InputError(
            f"{count} of {len(X)} sequences end in a zero token, and so give 0. {_PADDING_REMEDY}"
        )
    if (filler := _filler(X)) is not None:
        raise InputError(
            f"tokens that hold only {filler:g} come only at the ends of sequences. {_PADDING_REMEDY}"
        )
    return X


def _filler(X: np.ndarray) -> float | None:
    """A number that fills whole tokens, in runs of different lengths that all reach a sequence's end."""
    last = X[:, -1]
    numbers, counts = np.unique(last[last.min(axis=1) == last.max(axis=1), 0], return_counts=True)
    filler = numbers[counts.argmax()] if len(numbers) else np.nan
    filled = (np.isnan(X) if np.isnan(filler) else np.equal(X, filler)).all(axis=2)
    runs = filled.sum(axis=1)
    only_at_ends = (filled[:, 1:] >= filled[:, :-1]).all()
    return float(filler) if only_at_ends and runs.min() < runs.max() > 1 else None


def _without_padding(X: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    if lengths.shape != X.shape[:1] or lengths.dtype.kind not in "iuf":
        raise InputError(
            f"lengths must be {len(X)} integers, one a sequence, "
            f"but it has shape {lengths.shape} and type {lengths.dtype}"
        )
    if len(wrong := np.flatnonzero(~np.isin(lengths, np.arange(1, X.shape[1] + 1)))):
        raise InputError(
            f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, but must be a whole number from 1 to {X.shape[1]}"
        )
    padded = lengths < X.shape[1]
    if padded.any() and not X[padded, 0].any() and X[padded, -1].any(axis=1).all():
        raise InputError(
            "X looks padded at the start, but lengths keeps the first tokens. Move the padding to the end"
        )
    return [tokens[: int(length)] for tokens, length in zip(X, lengths, strict=True)]
