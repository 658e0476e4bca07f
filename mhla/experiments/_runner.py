"""Runs an experiment over its seeds and keeps its rows of results, which it can group and plot."""

import importlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from rich.progress import Progress

from .. import InputError
from .._files import replacing
from . import Name

_FORMAT_VERSION = 2  # raise it whenever the same settings and seed come to mean another trial
_START_AGAIN = "choose another --out, or start again with --overwrite in place of --resume"

Row = dict[str, Any]


def run_experiment(
    name: Name,
    size: str,
    folder: Path,
    first_seed: int,
    seed_count: int | None,
    progress: Progress,
    *,
    resume: bool = False,
) -> list[Row]:
    """Write results.json, after every trial so that a killed run can be resumed, then figure.png."""
    try:
        experiment = importlib.import_module(f".{name.name}", __package__)
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs {error.name}: pip install 'lisa-models[experiments]'") from None
    settings = experiment.SIZES[size]
    seeds = list(range(first_seed, first_seed + (seed_count or settings.seeds)))
    results = {
        "format_version": _FORMAT_VERSION,
        "experiment": name.value,
        "size": size,
        "settings": json.loads(json.dumps(asdict(settings))) | {"seeds": seeds},  # tuples read back as lists
        "complete": False,
        "cpu_seconds": 0.0,
        "summary": None,
        "rows": [],
    }
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            if resume and (folder / "results.json").exists():
                results |= _earlier_work(folder / "results.json", results)
            elif resume and (folder / "figure.png").exists():
                raise InputError(f"{folder} has a figure.png but no results.json to resume; {_START_AGAIN}")
            return _finish(experiment, results, folder, progress)
    except Timeout:
        raise InputError(f"an experiment is running in {folder}; wait, or choose another --out") from None


def _earlier_work(path: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """The rows and the time of the run in `path`, if the wanted run would have made them too."""
    try:
        saved = json.loads(path.read_bytes())
        was, now = (
            {key: run[key] for key in ("format_version", "experiment", "size")} | run["settings"]
            for run in (saved, wanted)
        )
        stray_seeds = {row["seed"] for row in saved["rows"]} - set(now["seeds"])
        seconds = float(saved["cpu_seconds"])
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged, or not an experiment's results; {_START_AGAIN}") from None
    for key in now | was:
        if key != "seeds" and was.get(key) != now.get(key):
            raise InputError(
                f"{path} has {key} {was.get(key)}, but this run has {now.get(key)}; {_START_AGAIN}"
            )
    if stray_seeds:
        raise InputError(
            f"{path} has results for seed {min(stray_seeds)}, which this run leaves out; "
            f"resume it with --seed {was['seeds'][0]} --seeds {len(was['seeds'])}"
        )
    return {"rows": saved["rows"], "cpu_seconds": seconds}


def _finish(experiment: ModuleType, results: dict[str, Any], folder: Path, progress: Progress) -> list[Row]:
    settings, seeds, rows = experiment.SIZES[results["size"]], results["settings"]["seeds"], results["rows"]
    started = time.process_time() - results["cpu_seconds"]

    def save() -> None:
        with replacing(folder / "results.json") as file:
            file.write(_as_json(results).encode())

    (folder / "figure.png").unlink(missing_ok=True)  # an earlier run's would not match these results
    save()
    total = len(seeds) * experiment.count(settings)
    task = progress.add_task(results["experiment"], total=total, completed=len(rows))
    for seed in seeds:
        for row in experiment.run(settings, seed, select(rows, seed=seed)):
            rows.append({"seed": seed, **row})
            results["cpu_seconds"] = round(time.process_time() - started, 1)
            save()
            progress.advance(task)

    rows.sort(key=lambda row: row["seed"])
    results |= {"complete": True, "summary": experiment.summarise(rows)}
    save()
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    experiment.draw(figure, rows)
    with replacing(folder / "figure.png") as file:
        figure.savefig(file, format="png", dpi=100)
    return results["summary"]


def _as_json(results: dict[str, Any]) -> str:
    """One line for each row, so that a run under version control grows by whole lines."""

    def lines(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in results.items()) + "\n}\n"


def select(rows: Sequence[Row], **values: Any) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in values.items())]


def group(rows: list[Row], *keys: str) -> dict[Any, list[Row]]:
    """The rows by their value of one key, or by their tuple of several."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(itemgetter(*keys)(row), []).append(row)
    return groups


def column(rows: list[Row], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows])


def medians(rows: list[Row], keys: list[str], values: list[str]) -> list[Row]:
    """One row for each combination of `keys`, with the median of each of `values`."""
    return [
        {key: part[0][key] for key in keys} | {name: float(np.median(column(part, name))) for name in values}
        for part in group(rows, *keys).values()
    ]


def plot_band(axes: Axes, x: ArrayLike, runs: ArrayLike, **style: Any) -> None:
    """The median of `runs` (seeds, points) and their range. On a log axis, a mean is the worst seed."""
    x, runs = np.asarray(x), np.asarray(runs)
    (line,) = axes.plot(x, np.median(runs, axis=0), **style)
    axes.fill_between(x, runs.min(axis=0), runs.max(axis=0), color=line.get_color(), alpha=0.12, linewidth=0)


def plot_rows(axes: Axes, rows: list[Row], x: str, y: str, **style: Any) -> None:
    points = group(rows, x)
    runs = np.transpose([column(part, y) for part in points.values()])
    plot_band(axes, list(points), runs, **({"marker": "o", "markersize": 4} | style))
