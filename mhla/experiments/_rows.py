"""Grouping and plotting result rows across seeds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]


def select(rows: Sequence[Row], **values: Any) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in values.items())]


def group(rows: list[Row], *keys: str) -> dict[tuple, list[Row]]:
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def column(rows: list[Row], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows])


def medians(rows: list[Row], keys: list[str], values: list[str]) -> list[Row]:
    """One row for each combination of `keys`, with the median of each of `values`."""
    return [
        dict(zip(keys, key, strict=True)) | {name: float(np.median(column(part, name))) for name in values}
        for key, part in group(rows, *keys).items()
    ]


def plot_band(axes: "Axes", x: ArrayLike, runs: ArrayLike, **style: Any) -> None:
    """The median of `runs` (seeds, points) and their range. On a log axis, a mean is the worst seed."""
    x, runs = np.asarray(x), np.asarray(runs)
    (line,) = axes.plot(x, np.median(runs, axis=0), **style)
    axes.fill_between(x, runs.min(axis=0), runs.max(axis=0), color=line.get_color(), alpha=0.12, linewidth=0)


def plot_rows(axes: "Axes", rows: list[Row], x: str, y: str, **style: Any) -> None:
    points = group(rows, x)
    runs = np.transpose([column(part, y) for part in points.values()])
    plot_band(axes, [key for (key,) in points], runs, **({"marker": "o", "markersize": 4} | style))
