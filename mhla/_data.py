"""Checks on sequences and labels, and their reduction to sufficient statistics in chunks of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import InputError


@dataclass(frozen=True)
class Spans:
    """Sequences that are runs of one array's rows, and may overlap. Only a slice of them is ever copied."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> np.ndarray | list[np.ndarray]:
        starts, lengths = self.starts[rows], self.lengths[rows]
        if lengths.min() == lengths.max():
            return self.tokens[starts[:, None] + np.arange(lengths[0])]
        return [self.tokens[start : start + length] for start, length in zip(starts, lengths, strict=True)]


Dataset = np.ndarray | Iterable[ArrayLike] | Spans
Statistics = tuple[np.ndarray, np.ndarray]  # S = Σ z zᵀ (N, d, d) and the last token (N, d)

HALF = np.finfo(np.float16)
NARROW_TYPES = {2**-7: "bfloat16", 2**-10: "float16", 2**-23: "float32"}  # by their epsilon
_WORK_MATRICES = 10  # at the peak: two summaries, a scaled copy, and an SVD with its workspace
_CHUNK_ROWS = 1024
_CHUNK_NUMBERS = 2**22


def feature_count(width: int) -> int:
    """ψ, the number of non-redundant features."""
    return width * width * (width + 1) // 2


def check_memory(width: int, outputs: int, memory_limit_gb: float, remedy: str) -> None:
    if not memory_limit_gb > 0:
        raise InputError(f"the memory limit is {memory_limit_gb} GB; it must be positive")
    needed_gb = _WORK_MATRICES * 8 * (feature_count(width) + outputs) ** 2 / 1e9
    if needed_gb > memory_limit_gb:
        raise InputError(
            f"width {width} has {feature_count(width):,} features, so the solver would need "
            f"{needed_gb:,.2f} GB, over the limit of {memory_limit_gb:g} GB. "
            f"{remedy}, or raise the memory limit"
        )


def chunks(count: int, numbers_per_row: int) -> Iterator[slice]:
    """Slices of `count` rows, each small enough for a work array of `numbers_per_row` columns."""
    rows = min(_CHUNK_ROWS, max(1, _CHUNK_NUMBERS // max(1, numbers_per_row)))
    return (slice(start, start + rows) for start in range(0, count, rows))


def real_array(value: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(value):  # `asarray` would uncover what the mask hides
        raise InputError(f"{name} has masked entries; remove them, leaving a list of shorter sequences")
    try:
        array = np.asarray(value)
    except ValueError as error:
        lengths = [len(list(row)) if np.iterable(row) else 1 for row in value]
        for index, length in enumerate(lengths):
            if length != lengths[0]:
                raise InputError(
                    f"{name}[{index}] has length {length}, but {name}[0] has length {lengths[0]}; "
                    "give them all the same length"
                ) from None
        raise InputError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, but its type is {array.dtype}; convert it to float")
    return array


def dtype_epsilon(dtype: np.dtype) -> float:
    """The relative spacing of numbers of this type, once they are in double precision."""
    return float(np.finfo(dtype if dtype.kind == "f" and dtype.itemsize < 8 else np.float64).eps)


def require_finite(array: np.ndarray, name: str) -> None:
    for rows in chunks(len(array), array[:1].size):
        finite = np.isfinite(array[rows])
        if not finite.all():
            position = np.argwhere(~finite)[0]
            position[0] += rows.start
            where = ", ".join(map(str, position))
            raise InputError(f"{name}[{where}] is {array[tuple(position)]}; remove or replace it")


def check_sequence(value: ArrayLike, name: str, width: int | None = None) -> np.ndarray:
    tokens = real_array(value, name)
    if tokens.size == 0:
        raise InputError(f"{name} is empty; a sequence needs at least one token of width 1 or more")
    if tokens.ndim != 2:
        raise InputError(
            f"{name} has shape {tokens.shape}, but a sequence is (tokens, width), "
            "and a dataset is a list of sequences"
        )
    if width is not None and tokens.shape[1] != width:
        raise InputError(f"{name} has width {tokens.shape[1]}, but width {width} is expected")
    require_finite(tokens, name)
    return tokens


def check_labels(value: ArrayLike, count: int) -> np.ndarray:
    labels = real_array(value, "y")
    if labels.ndim not in (1, 2) or 0 in labels.shape[1:]:
        raise InputError(f"y has shape {labels.shape}; give one label a sequence, as (N,) or (N, outputs)")
    if len(labels) != count:
        unmatched = f"X[{len(labels)}] has no label" if len(labels) < count else f"y[{count}] has no sequence"
        raise InputError(f"X has {count} sequences but y has {len(labels)} labels, so {unmatched}")
    require_finite(labels, "y")
    if max(float(labels.max()), -float(labels.min())) > 1e150:
        raise InputError("y has entries beyond 1e150, whose squared error overflows; rescale them towards 1")
    return labels


class Sequences:
    """A checked dataset. It refers to the caller's arrays and copies only one chunk at a time."""

    def __init__(self, X: Dataset, width: int | None = None) -> None:
        self.items: Any
        if isinstance(X, Spans):
            check_sequence(X.tokens, "the table", width)
            self.items, self.longest, self.width = X, int(X.lengths.max()), X.tokens.shape[1]
            dtypes = {X.tokens.dtype}
        elif hasattr(X, "shape") and np.asarray(X).dtype != object:
            self.items = array = _check_array(X, width)
            self.longest, self.width = array.shape[1:]
            dtypes = {array.dtype}
        else:
            self.items = _check_list(X, width)
            self.longest, self.width = max(map(len, self.items)), self.items[0].shape[1]
            dtypes = {tokens.dtype for tokens in self.items}
        self.epsilon = max(map(dtype_epsilon, dtypes))

    def __len__(self) -> int:
        return len(self.items)

    def apparent_epsilon(self) -> float:
        """That of the narrower type whose digits the first sequences fill exactly, or else their own."""
        values = np.concatenate([tokens[-64:].ravel() for tokens in self.items[:64]], dtype=np.float64)
        digits = int(np.bitwise_or.reduce(values.view(np.uint64))) % 2**52
        finest = (digits & -digits) / 2**52
        is_rounded = finest in NARROW_TYPES and (values % 1).any()  # whole numbers are taken as exact
        return max(self.epsilon, finest * bool(is_rounded))

    def statistics(self, numbers_per_row: int) -> Iterator[tuple[slice, Statistics]]:
        """Chunk by chunk, in float64. `numbers_per_row` is the size of what the caller makes of each row."""
        for rows in chunks(len(self), max(numbers_per_row, self.width * max(self.width, self.longest))):
            part = self.items[rows]
            if isinstance(part, np.ndarray):
                part = part.astype(np.float64, copy=False)
                yield rows, (np.ascontiguousarray(part.transpose(0, 2, 1)) @ part, part[:, -1])
            else:
                part = [tokens.astype(np.float64, copy=False) for tokens in part]
                yield rows, (np.array([z.T @ z for z in part]), np.array([z[-1] for z in part]))


def prefix_statistics(tokens: np.ndarray, numbers_per_row: int) -> Iterator[tuple[slice, Statistics]]:
    """The statistics of every prefix of one sequence, in time linear in its length."""
    width = tokens.shape[1]
    earlier = np.zeros((width, width))
    for rows in chunks(len(tokens), max(numbers_per_row, width * width)):
        part = tokens[rows].astype(np.float64, copy=False)
        moments = earlier + np.cumsum(part[:, :, None] * part[:, None, :], axis=0)
        earlier = moments[-1]
        yield rows, (moments, part)


def _check_array(X: Any, width: int | None) -> np.ndarray:
    array = real_array(X, "X")
    if array.ndim != 3:
        raise InputError(
            f"X has shape {array.shape}, but a dataset is (sequences, tokens, width) or a list of sequences; "
            "for a single sequence pass X[None]"
        )
    if 0 in array.shape[1:]:
        raise InputError(f"X[0] is empty, as X has shape {array.shape}; a sequence needs at least one token")
    if width is not None and array.shape[2] != width:
        raise InputError(f"X has width {array.shape[2]}, but width {width} is expected")
    require_finite(array, "X")
    return array


def _check_list(X: Any, width: int | None) -> list[np.ndarray]:
    if not np.iterable(X):
        raise InputError(f"X is {X!r}; pass a (sequences, tokens, width) array or a list of sequences")
    items = []
    for index, value in enumerate(X):
        items.append(check_sequence(value, f"X[{index}]", width))
        width = items[0].shape[1]
    if not items:
        raise InputError("X holds no sequences; pass at least one")
    return items
