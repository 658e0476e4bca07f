"""Sequences and labels from a table with one row for each token."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from ._csv import MISSING, Sheet, name_key, number, plain_text, read_sheet
from ._data_file import Warn
from ._files import read_arrays
from ._solver import check_memory
from ._time_order import check_time_order
from .errors import InputError

_SUFFIXES = (".csv", ".tsv", ".txt")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Layout:
    """How rows become sequences. A model keeps it, so that `predict` cannot read its table in another way."""

    label: list[str]
    column: list[str]
    sequence: str | None = None
    window: int | None = None
    ahead: int = 0
    constant: bool = False

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"table_layout": np.array(json.dumps(asdict(self)))}

    @classmethod
    def of_model(cls, path: Path) -> "Layout":
        saved = read_arrays(path, [], ["table_layout"])
        if not saved:
            raise InputError(f"{path} was not fitted to a table, so it names no columns; give it an .npz")
        try:
            return cls(**json.loads(saved["table_layout"].item()))
        except (ValueError, TypeError):
            raise InputError(f"cannot read the columns that {path} names; fit it again") from None


@dataclass(frozen=True)
class Samples:
    """In the order of their last rows."""

    X: list[np.ndarray]
    y: np.ndarray  # NaN where the table gives no label
    lines: list[int]  # of each last token
    layout: Layout  # with the token's columns spelt out
    rounding: float  # the tokens' last digit, relative to their size, in the coarsest column

    def labelled(self, warn: Warn) -> tuple[list[np.ndarray], np.ndarray]:
        known = ~np.isnan(self.y).any(axis=1)
        if not known.any():
            place = f"{self.layout.ahead} rows after" if self.layout.ahead else "in"
            raise InputError(f"no sequence has a label; put {self.layout.label} {place} each one's last row")
        if not known.all():
            warn(
                f"left out {np.sum(~known)} of {len(known)} sequences for want of a label; "
                f"the first ends on line {self.lines[known.argmin()]}"
            )
        return [tokens for tokens, keep in zip(self.X, known, strict=True) if keep], self.y[known]


def read_table(
    path: Path, layout: Layout, warn: Warn, *, predicting: bool = False, memory_limit_gb: float = np.inf
) -> Samples:
    """When `predicting`, labels are optional, and windows run on to the last row despite `ahead`."""
    _check(layout, path)
    grouping = [layout.sequence] if layout.sequence else []

    def check_width(names: list[str]) -> None:
        width = len(layout.column or _other_names(names, layout)) + layout.constant
        check_memory(width, len(layout.label), memory_limit_gb, "Choose fewer columns with --column")

    sheet = read_sheet(path, [*layout.column, *layout.label, *grouping], warn, check_width)
    if predicting and not any(map(sheet.has, layout.label)):
        labels = np.full((len(sheet.rows), len(layout.label)), np.nan)
    else:
        labels = sheet.numbers(layout.label, "")
    groups = _groups(sheet, layout.sequence)
    if layout.window:  # an empty row parts two recordings
        groups = [list(part) for rows in groups for _, part in groupby(rows, sheet.blocks.__getitem__)]
    layout = replace(layout, column=layout.column or _other_columns(sheet, layout, warn))
    remedy = "" if predicting else ", or choose the token's columns with --column"
    tokens = sheet.numbers(layout.column, remedy)
    if len(missing := np.argwhere(np.isnan(tokens))):
        row, column = missing[0].tolist()
        raise InputError(f"{sheet.where(row, layout.column[column])} has no value; fill it in{remedy}")
    _check_order(sheet, groups, layout)
    with np.errstate(over="ignore"):  # such data are refused where they are used
        sizes = np.sqrt(np.mean(tokens**2, axis=0))
    rounding = max(
        sheet.rounding(name) / (size or 1) for name, size in zip(layout.column, sizes, strict=True)
    )
    if layout.constant:
        tokens = np.column_stack([tokens, np.ones(len(tokens))])

    if layout.window:
        found = list(_windows(sheet, groups, tokens, labels, layout, warn, predicting))
    else:
        found = [(rows[-1], tokens[rows], labels[rows[-1]]) for rows in groups]
        if any(len(np.unique(part[np.isfinite(part)])) > 1 for rows in groups for part in labels[rows].T):
            warn("labels change within a sequence, and only its last row's count; --window uses every row's")
    ends, X, y = zip(*sorted(found, key=lambda sample: sample[0]), strict=True)
    return Samples(list(X), np.array(y), [sheet.lines[end] for end in ends], layout, rounding)


def _check(layout: Layout, path: Path) -> None:
    if not (layout.sequence or layout.window):
        raise InputError(
            f"say how the rows of {path} form sequences: "
            "by the column that names them, with --sequence NAME, or as a time series, with --window ROWS"
        )
    if layout.ahead and not layout.window:
        raise InputError("--ahead applies only to --window; add that option")
    for flag, names in (("--label", layout.label), ("--column", layout.column)):
        if len(set(map(name_key, names))) < len(names):
            raise InputError(f"{flag} repeats a name, in {names}; give each once")


def _check_order(sheet: Sheet, groups: list[list[int]], layout: Layout) -> None:
    """Without windows, attention sees only which row is last."""
    if layout.window:
        steps = [step for rows in groups for step in pairwise(rows)]
    else:
        steps = [(row, rows[-1]) for rows in groups for row in rows[:-1]]
    others = set(map(name_key, [*layout.label, *filter(None, [layout.sequence])]))
    check_time_order(sheet, np.array(steps, int).reshape(-1, 2), set(map(name_key, layout.column)), others)


def _other_names(names: list[str], layout: Layout) -> list[str]:
    """A label that lies ahead is no giveaway, so its column's past is part of the token."""
    taken = set(map(name_key, [layout.sequence or "", *([] if layout.ahead else layout.label), ""]))
    return [name for name in names if name_key(name) not in taken]


def _other_columns(sheet: Sheet, layout: Layout, warn: Warn) -> list[str]:
    for place, name in enumerate(sheet.names):
        if not name and any(row[place] for row in sheet.rows):
            warn(f"left out column {place + 1} of {sheet.path}, which has no name")
    if names := _other_names(sheet.names, layout):
        return names
    raise InputError(f"{sheet.path} has no column left for the tokens; add one, or forecast with --ahead")


def _groups(sheet: Sheet, name: str | None) -> list[list[int]]:
    if not name:
        return [list(range(len(sheet.rows)))]
    groups: dict[str, list[int]] = {}
    for row, cell in enumerate(sheet.text(name)):
        groups.setdefault(plain_text(cell), []).append(row)
    spellings: dict[str | Decimal, str] = {}
    for spelling, (row, *_) in groups.items():
        if not spelling:
            raise InputError(f"{sheet.where(row, name)} is empty; name the sequence in every row")
        if spelling.casefold() in MISSING:
            raise InputError(
                f"{sheet.where(row, name)} is {spelling!r}, which may mean that it is missing; "
                "name the sequence in every row, and in another way if that is its name"
            )
        if (other := spellings.setdefault(_gist(spelling), spelling)) != spelling:
            raise InputError(
                f"{sheet.where(row, name)} is {spelling!r}, and on line {sheet.lines[groups[other][0]]} "
                f"{other!r}; spell them alike if they are one sequence, or else rename one"
            )
    return list(groups.values())


def _gist(name: str) -> str | Decimal:
    """What is left without case and invisible marks; of a number, such as 07 or 7.0, its value."""
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return name_key(visible) if number(visible) is None else Decimal(visible)


def _windows(
    sheet: Sheet,
    groups: list[list[int]],
    tokens: np.ndarray,
    labels: np.ndarray,
    layout: Layout,
    warn: Warn,
    predicting: bool,
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each window's last row, tokens and label."""
    assert layout.window
    needed = layout.window + (0 if predicting else layout.ahead)
    if (longest := max(map(len, groups))) < needed:
        raise InputError(
            f"a window needs {needed} rows, but the longest series in {sheet.path} has {longest}; "
            "add rows, remove empty ones that part a series, or fit a smaller --window"
        )
    if short := sum(len(rows) < needed for rows in groups):
        warn(f"left out {short} of {len(groups)} series, which have fewer than {needed} rows")
    unknown = np.full(labels.shape[1], np.nan)
    for rows in groups:
        series = tokens[rows]
        for start in range(len(rows) - needed + 1):
            last = start + layout.window - 1
            label = labels[rows[last + layout.ahead]] if last + layout.ahead < len(rows) else unknown
            yield rows[last], series[start : last + 1], label
