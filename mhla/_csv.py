"""A CSV file's columns, by name, as text or as numbers."""

import csv
import math
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.dtypes import StringDType

from . import InputError
from ._files import warn

_DELIMITERS = ",;\t"
_ROWS_TO_SEARCH = 50  # for the header
_ROWS_AT_A_TIME = 4096
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "median", "count", "std", "stdev"}
_EXTREMES = {"min", "max", "minimum", "maximum"}  # summaries only under another: Min and Max are names too


def plain_text(text: str) -> str:
    """One form for what looks the same: accents composed, and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    """Names of columns match whatever their case, spacing and way of writing accents."""
    return plain_text(name.casefold())


class Sheet:
    """Opening one reads only its header, so that the caller can refuse it before `read_rows`.

    The header is the first row with the `wanted` names, so a title may stand above it.
    """

    cells: np.ndarray  # (rows, names), without empty rows. NumPy's strings take a fifth of Python's memory
    lines: np.ndarray  # where each row is in the file
    blocks: np.ndarray  # for each, a number that changes after an empty row

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        keys, candidates = set(map(name_key, wanted)), []
        for delimiter in _DELIMITERS:
            filled = ((line, cells) for line, cells in _rows(path, delimiter, strict=False) if any(cells))
            for line, cells in islice(filled, _ROWS_TO_SEARCH):
                score = len(keys & set(map(name_key, cells))), len(cells) > 1, -line, len(cells)
                candidates.append((score, delimiter, line, cells))
        if not candidates:
            raise InputError(f"{path} is empty; give it a header, then one row for each token")
        self.path = path
        _, self.delimiter, self.header_line, self.names = max(candidates)
        if not keys and all(number(name) is not None for name in self.names if name):
            raise InputError(f"{path} starts with numbers; add a header that names its columns")

    def read_rows(self) -> None:
        cells, lines = self._read_body()
        filled = np.flatnonzero((cells != "").any(axis=1))
        if not len(filled):
            raise InputError(f"{self.path} has no rows under its header; add one for each token")
        if len(filled) < len(cells):
            cells, lines = cells[filled], lines[filled]
        end = _start_of_summaries(self.path, cells, lines)
        self.cells, self.lines = cells[:end], lines[:end]
        above = filled[:end] - np.arange(end)  # the empty rows above each
        # An empty row after every row, as doubled line ends give, parts nothing.
        self.blocks = above - np.arange(end) * np.diff(above).min(initial=above[-1])

    def has(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.names)

    def text(self, name: str) -> list[str]:
        places = [place for place, other in enumerate(self.names) if name_key(other) == name_key(name)]
        if not places:
            raise InputError(f"{self.path} has no column named {name!r}; its header is {self.names}")
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns named {name!r}; rename all but one")
        return self.cells[:, places[0]].tolist()

    def numbers(self, names: Sequence[str], remedy: str) -> np.ndarray:
        """(rows, names), with NaN where a value is missing."""
        values = np.empty((len(self.cells), len(names)))
        for column, name in enumerate(names):
            for row, cell in enumerate(self._numerals(name)):
                value = math.nan if cell.casefold() in MISSING else number(cell)
                if value is None:
                    raise InputError(
                        f"{self.where(row, name)} is {self.text(name)[row][:40]!r}; "
                        f"write a plain number, such as 1234.5{remedy}"
                    )
                values[row, column] = value
        return values

    def rounding(self, name: str) -> float:
        """The usual worth of the last digit in a column of numbers. Whole numbers are taken as exact."""
        values = [Decimal(cell) for cell in self._numerals(name)[:1000]]
        exponents = [int(value.as_tuple().exponent) for value in values if float(value) % 1]
        return 10 ** float(np.median(exponents)) if exponents else 0.0

    def where(self, row: int, name: str) -> str:
        return f"{self.path}, line {self.lines[row]}: {name!r}"

    def _read_body(self) -> tuple[np.ndarray, np.ndarray]:
        """All the cells below the header, and each row's line."""
        rows = (row for row in _rows(self.path, self.delimiter, strict=True) if row[0] > self.header_line)
        width, lines = len(self.names), array("q")
        parts: list[np.ndarray] = [np.empty((0, width), StringDType())]
        while some := list(islice(rows, _ROWS_AT_A_TIME)):
            for line, cells in some:
                if any(cells[width:]):
                    raise InputError(
                        f"{self.path}, line {line}, has {len(cells)} cells, but the header on line "
                        f"{self.header_line} has {width}; name every column, "
                        f"and look for a stray {self.delimiter!r}"
                    )
                cells[width:] = [""] * (width - len(cells))
                lines.append(line)
            parts.append(np.array([cells for _, cells in some], StringDType()))
        return np.concatenate(parts), np.array(lines)

    def _numerals(self, name: str) -> list[str]:
        """Commas are decimal only in a column with no point, and a number that cannot be read otherwise."""
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in self.text(name)]
        pointed = [cell for cell in cells if "." in cell]
        if not pointed and any(map(_has_decimal_comma, cells)):
            return [cell.replace(",", ".") for cell in cells]
        if pointed and all(map(_THOUSANDS.fullmatch, pointed)) and (sign := self._sign_of_thousands(cells)):
            raise InputError(
                f"{self.where(cells.index(pointed[0]), name)} is {pointed[0]!r}, {sign}, so its point may "
                "stand between thousands; write numbers without that mark, with one decimal mark throughout, "
                f"and if it is decimal, as {pointed[0]}0"
            )
        return cells

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(map(_has_decimal_comma, self.cells[np.strings.find(self.cells, ",") >= 0]))

    def _sign_of_thousands(self, cells: list[str]) -> str | None:
        """For a column whose every point has three digits after it."""
        if self._has_decimal_commas:
            return "in a table with decimal commas"
        if self.delimiter == "," or any(map(_has_decimal_point, self.cells.flat)):
            return None
        if self.delimiter == ";" and len(self.names) > 1:
            return "in a table with semicolons"
        return "beside whole numbers" if any(cell.lstrip("+-").isdigit() for cell in cells) else None


def _start_of_summaries(path: Path, cells: np.ndarray, lines: np.ndarray) -> int:
    """They are the rows at the foot that each bring a word such as "Total", new to its column."""
    end, words = len(cells), {}
    for row in reversed(range(1, len(cells))):
        if word := _new_word(cells, row, _SUMMARIES):
            end = row
        elif not (word := _new_word(cells, row, _EXTREMES)):
            break
        words[row] = word
    for row in range(end, len(cells)):
        warn(f"left out line {lines[row]} of {path}, which says {words[row]!r} and so looks like a summary")
    return end


def _new_word(cells: np.ndarray, row: int, among: set[str]) -> str | None:
    for place, cell in enumerate(cells[row]):
        if name_key(cell).rstrip(":") in among and cell not in cells[:row, place]:
            return cell
    return None


def _rows(path: Path, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and its cells."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
            for row in reader:
                yield reader.line_num, [cell.strip() for cell in row]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise InputError(f"cannot read {path} as CSV: {error}; check its quotation marks") from None


def _has_decimal_point(cell: str) -> bool:
    return "." in cell and number(cell) is not None and not _THOUSANDS.fullmatch(cell)


def _has_decimal_comma(cell: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(cell)) and not _THOUSANDS.fullmatch(cell)


def number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None
