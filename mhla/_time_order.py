"""Rows are taken in the file's order. This refuses a table whose own dates or times say otherwise."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from ._csv import MISSING, Sheet, name_key, number
from .errors import InputError

_TIME_NAME = re.compile(r"^t$|\b(date|datetime|time|timestamp|year|month|week|day|hour|step|frame)s?\b")
_FALLS_PER_RISE = 9  # hours and months start again, so one step in 24 or 12 goes against their order
_LEAST_FALLS = 10  # of a column that neither its name nor its cells show to be a time


def check_time_order(
    sheet: Sheet, steps: np.ndarray, tokens: Collection[str], others: Collection[str]
) -> None:
    """`steps` is (N, 2): rows, each with one that must not be earlier. `others` are columns to pass over."""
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
    cells = [row[place] for row in sheet.rows]
    first = next((cell for cell in cells if cell.casefold() not in MISSING), "")
    if number(first.replace(",", ".")) is not None:
        return False, [np.array([number(cell.replace(",", ".")) for cell in cells], float)]
    if math.isnan(seconds := _seconds(first)):
        return False, [np.full(len(cells), np.nan)]
    is_dated = seconds == _seconds(first, year=2004)
    readings = list(_readings(cells))
    strays = [
        int(row) for row in np.flatnonzero(np.isnan(readings[0])) if cells[row].casefold() not in MISSING
    ]
    if is_dated and 0 < len(strays) < len(cells) / 2:
        raise InputError(
            f"{sheet.where(strays[0], sheet.names[place])} is {cells[strays[0]][:40]!r}, among dates; "
            "correct it, or remove the row if it is a summary or a note"
        )
    return is_dated, readings


def _readings(cells: list[str]) -> Iterator[np.ndarray]:
    for day_first in (False, True):
        known = {cell: _seconds(cell, day_first) for cell in set(cells)}
        yield np.array([known[cell] for cell in cells])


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
