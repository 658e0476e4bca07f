"""Sequences and labels from a table with one row for each token."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

import numpy as np
from dateutil import parser

from . import InputError
from ._csv import MISSING, Sheet, name_key, number, plain_text
from ._data import Spans, check_memory
from ._files import array_names, read_arrays, warn

_TIME_NAME = re.compile(r"^t$|\b(date|datetime|time|timestamp|year|month|week|day|hour|step|frame)s?\b")
_FALLS_PER_RISE = 9  # hours and months start again, so one step in 24 or 12 goes against their order
_LEAST_FALLS = 10  # of a column that neither its name nor its cells show to be a time


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt")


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
        if "table_layout" not in array_names(path):
            raise InputError(f"{path} was not fitted to a table, so it names no columns; give it an .npz")
        (saved,) = read_arrays(path, "table_layout")
        try:
            return cls(**json.loads(saved.item()))
        except (ValueError, TypeError):
            raise InputError(f"cannot read the columns that {path} names; fit it again") from None


@dataclass(frozen=True)
class Samples:
    """In the order of their last rows."""

    X: Spans
    y: np.ndarray  # NaN where the table gives no label
    lines: np.ndarray  # of each last token
    layout: Layout  # with the token's columns spelt out
    rounding: float  # the tokens' last digit, relative to their size, in the coarsest column

    def labelled(self) -> tuple[Spans, np.ndarray]:
        known = ~np.isnan(self.y).any(axis=1)
        if not known.any():
            place = f"{self.layout.ahead} rows after" if self.layout.ahead else "in"
            raise InputError(f"no sequence has a label; put {self.layout.label} {place} each one's last row")
        if not known.all():
            warn(
                f"left out {np.sum(~known)} of {len(known)} sequences for want of a label; "
                f"the first ends on line {self.lines[known.argmin()]}"
            )
        return Spans(self.X.tokens, self.X.starts[known], self.X.lengths[known]), self.y[known]


def read_table(
    path: Path, layout: Layout, *, predicting: bool = False, memory_limit_gb: float = np.inf
) -> Samples:
    """When `predicting`, labels are optional, and windows run on to the last row despite `ahead`."""
    _check(layout, path)
    wanted = [*layout.column, *layout.label, *filter(None, [layout.sequence])]
    sheet = Sheet(path, wanted)
    columns = layout.column or _other_names(sheet.names, layout)
    if all(map(sheet.has, wanted)):  # or else a missing name is the fault to report
        remedy = "Choose fewer columns with --column"
        check_memory(len(columns) + layout.constant, len(layout.label), memory_limit_gb, remedy)
    sheet.read_rows()
    if predicting and not any(map(sheet.has, layout.label)):
        labels = np.full((len(sheet.cells), len(layout.label)), np.nan)
    else:
        labels = sheet.numbers(layout.label, "")
    series = _series_numbers(sheet, layout.sequence)
    order = np.argsort(series, kind="stable")  # the rows, with each series in one run
    parts = [series, sheet.blocks] if layout.window else [series]  # an empty row parts two recordings
    firsts = np.flatnonzero(np.diff(np.array(parts)[:, order], prepend=-1).any(axis=0))
    lengths = np.diff(firsts, append=len(order))
    lasts = firsts + lengths - 1
    if not layout.column:
        _check_default_columns(sheet, columns)
        layout = replace(layout, column=columns)
    remedy = "" if predicting else ", or choose the token's columns with --column"
    tokens = sheet.numbers(layout.column, remedy)
    if len(missing := np.argwhere(np.isnan(tokens))):
        row, column = missing[0].tolist()
        raise InputError(f"{sheet.where(row, layout.column[column])} has no value; fill it in{remedy}")
    # Without windows, attention sees only which row is last.
    places, last_of = np.arange(len(order)), np.repeat(lasts, lengths)
    steps = np.column_stack([order, order[np.minimum(places + 1, last_of) if layout.window else last_of]])
    _check_time_order(sheet, steps, layout)
    with np.errstate(over="ignore"):  # such data are refused where they are used
        sizes = np.sqrt(np.mean(tokens**2, axis=0))
    rounding = max(
        sheet.rounding(name) / (size or 1) for name, size in zip(layout.column, sizes, strict=True)
    )
    if layout.constant:
        tokens = np.column_stack([tokens, np.ones(len(tokens))])

    labels = labels[order]
    if layout.window:
        _check_window(sheet, lengths, layout.window + (0 if predicting else layout.ahead))
        has_label = places + layout.ahead <= last_of
        ends = places[(places - np.repeat(firsts, lengths) >= layout.window - 1) & (has_label | predicting)]
        lengths = np.full(len(ends), layout.window)
        labels = np.where(has_label[:, None], np.roll(labels, -layout.ahead, axis=0), np.nan)
    else:
        ends = lasts
        varies = (np.fmin.reduceat(labels, firsts) < np.fmax.reduceat(labels, firsts)).any(axis=1)
        if varies.any() and not predicting:
            raise InputError(
                f"{path} has differing labels in the sequence that ends on line "
                f"{sheet.lines[order[lasts[varies.argmax()]]]}; keep only each last row's, "
                "or learn from them all with --window ROWS"
            )
    by_line = np.argsort(order[ends])
    ends, lengths = ends[by_line], lengths[by_line]
    X = Spans(tokens[order], ends + 1 - lengths, lengths)
    return Samples(X, labels[ends], sheet.lines[order[ends]], layout, rounding)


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


def _other_names(names: list[str], layout: Layout) -> list[str]:
    """A label that lies ahead is no giveaway, so its column's past is part of the token."""
    taken = set(map(name_key, [layout.sequence or "", *([] if layout.ahead else layout.label), ""]))
    return [name for name in names if name_key(name) not in taken]


def _check_default_columns(sheet: Sheet, columns: list[str]) -> None:
    for place, name in enumerate(sheet.names):
        if not name and any(sheet.cells[:, place]):
            warn(f"left out column {place + 1} of {sheet.path}, which has no name")
    if not columns:
        raise InputError(f"{sheet.path} has no column left for the tokens; add one, or forecast with --ahead")


def _series_numbers(sheet: Sheet, name: str | None) -> np.ndarray:
    """For each row, the first row of its series."""
    if not name:
        return np.zeros(len(sheet.cells), int)
    firsts: dict[str, int] = {}
    series = [firsts.setdefault(plain_text(cell), row) for row, cell in enumerate(sheet.text(name))]
    spellings: dict[str | Decimal, str] = {}
    for spelling, row in firsts.items():
        if not spelling:
            raise InputError(f"{sheet.where(row, name)} is empty; name the sequence in every row")
        if spelling.casefold() in MISSING:
            raise InputError(
                f"{sheet.where(row, name)} is {spelling!r}, which may mean that it is missing; "
                "name the sequence in every row, and in another way if that is its name"
            )
        if (other := spellings.setdefault(_gist(spelling), spelling)) != spelling:
            raise InputError(
                f"{sheet.where(row, name)} is {spelling!r}, and on line {sheet.lines[firsts[other]]} "
                f"{other!r}; spell them alike if they are one sequence, or else rename one"
            )
    return np.array(series)


def _gist(name: str) -> str | Decimal:
    """What is left without case and invisible marks; of a number, such as 07 or 7.0, its value."""
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return name_key(visible) if number(visible) is None else Decimal(visible)


def _check_window(sheet: Sheet, lengths: np.ndarray, needed: int) -> None:
    if lengths.max() < needed:
        raise InputError(
            f"a window needs {needed} rows, but the longest series in {sheet.path} has {lengths.max()}; "
            "add rows, remove empty ones that part a series, or fit a smaller --window"
        )
    if short := np.sum(lengths < needed):
        warn(f"left out {short} of {len(lengths)} series, which have fewer than {needed} rows")


def _check_time_order(sheet: Sheet, steps: np.ndarray, layout: Layout) -> None:
    """Rows are taken in the file's order. Refuse a table whose own dates or times say otherwise.

    `steps` is (N, 2): rows, each with one that must not be earlier.
    """
    tokens = set(map(name_key, layout.column))
    others = set(map(name_key, [*layout.label, *filter(None, [layout.sequence])]))
    backward: dict[bool, list[tuple[str, np.ndarray]]] = {True: [], False: []}  # by whether they hold dates
    in_order = set()
    for place, name in enumerate(sheet.names):
        is_named = bool(_TIME_NAME.search(name_key(name).replace("_", " ")))
        if name_key(name) in others or (name_key(name) in tokens and not is_named):
            continue
        is_dated, readings = _times(sheet, place)
        changes = min(
            (times[steps[:, 1]] - times[steps[:, 0]] for times in readings), key=lambda some: np.sum(some < 0)
        )
        falls, rises = np.sum(changes < 0), np.sum(changes > 0)
        if falls and (is_dated or (falls > _FALLS_PER_RISE * rises and (is_named or falls >= _LEAST_FALLS))):
            backward[is_dated].append((name, steps[np.argmax(changes < 0)]))
        elif rises and not falls and (is_dated or is_named):
            in_order.add(is_dated)
    # One column in order is enough, as others may be birthdays or countdowns. Dates outrank numbers.
    for is_dated in (True, False):
        if is_dated in in_order:
            return
        for name, (first, second) in backward[is_dated]:
            raise InputError(
                f"{sheet.where(second, name)} is earlier than on line {sheet.lines[first]}; sort the rows "
                "with the oldest first, or remove that column if it does not give their order"
            )


def _times(sheet: Sheet, place: int) -> tuple[bool, list[np.ndarray]]:
    """Whether the column holds dates with years, and its values in each way of reading them."""
    cells = sheet.cells[:, place].tolist()
    first = next((cell for cell in cells if cell.casefold() not in MISSING), "")
    if number(first.replace(",", ".")) is not None:
        return False, [np.array([number(cell.replace(",", ".")) for cell in cells], float)]
    if math.isnan(seconds := _seconds(first)):
        return False, [np.full(len(cells), np.nan)]
    is_dated = seconds == _seconds(first, year=2004)
    readings = [
        np.fromiter((_seconds(cell, day_first) for cell in cells), float) for day_first in (False, True)
    ]
    strays = [
        int(row) for row in np.flatnonzero(np.isnan(readings[0])) if cells[row].casefold() not in MISSING
    ]
    if is_dated and 0 < len(strays) < len(cells) / 2:
        raise InputError(
            f"{sheet.where(strays[0], sheet.names[place])} is {cells[strays[0]][:40]!r}, among dates; "
            "correct it, or remove the row if it is a summary or a note"
        )
    return is_dated, readings


@lru_cache(2**16)  # series often share their dates, which are slow to parse
def _seconds(cell: str, day_first: bool = False, year: int = 2000) -> float:
    """NaN for what is no date or time. `year` stands in for a missing one."""
    with suppress(ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            in_months = re.sub(r"[- ]?Q([1-4])$", r"-0\1", cell)  # quarters, which keep their order
            is_day_first = day_first and not cell[:4].isdigit()
            moment = parser.parse(
                in_months, default=datetime(year, 1, 1), dayfirst=is_day_first, ignoretz=True
            )
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return math.nan
