"""Runs an experiment over its seeds, and keeps its results."""

import importlib
import json
import time
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Literal

from rich.progress import Progress

from .._files import replacing
from ..errors import InputError
from ._rows import Row

Size = Literal["quick", "default", "paper"]
_FORMAT_VERSION = 1


class Name(StrEnum):
    """Each member's name is that of its module."""

    width_depth = "width-depth"
    associative_memory = "associative-memory"
    dfa_transformer = "dfa-transformer"
    excess_risk = "excess-risk"
    learn_machine = "learn-machine"


def run_experiment(
    name: Name, size: Size, folder: Path, first_seed: int, seed_count: int | None, progress: Progress
) -> list[Row]:
    """Write results.json, after every row so that an interrupted run keeps them, then figure.png."""
    from matplotlib.figure import Figure

    try:
        experiment = importlib.import_module(f".{name.name}", __package__)
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs {error.name}: pip install 'lisa-models[experiments]'") from None
    settings = experiment.SIZES[size]
    seeds = list(range(first_seed, first_seed + (seed_count or settings.seeds)))
    rows: list[Row] = []
    started = time.process_time()

    def save(summary: list[Row] | None) -> None:
        results = {
            "format_version": _FORMAT_VERSION,
            "experiment": name.value,
            "size": size,
            "settings": asdict(settings) | {"seeds": seeds},
            "complete": summary is not None,
            "cpu_seconds": round(time.process_time() - started, 1),
            "summary": summary,
            "rows": rows,
        }
        with replacing(folder / "results.json") as file:
            file.write(json.dumps(results, indent=1).encode())

    save(None)
    (folder / "figure.png").unlink(missing_ok=True)  # an earlier run's would not match these results
    task = progress.add_task(name.value, total=len(seeds) * experiment.count(settings))
    for seed in seeds:
        for row in experiment.run(settings, seed):
            rows.append({"seed": seed, **row})
            save(None)
            progress.advance(task)

    summary = experiment.summarise(rows)
    save(summary)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    experiment.draw(figure, rows)
    with replacing(folder / "figure.png") as file:
        figure.savefig(file, format="png", dpi=100)
    return summary
