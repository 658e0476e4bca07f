"""`lisa tables`"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from lisa_models.runtime.printing import printable

if TYPE_CHECKING:
    from lisa_models.analysis.tables import Row, Run

_HEADER = ["Method", "Host", "Attention", "The paper's", "Ours", "Run"]
_REASONS_SHOWN = 3


def command(
    folders: Annotated[
        list[Path] | None,
        Argument(help="Runs of timm's, mmseg's or mmdet's train.py, or folders that hold such runs."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each recipe and every reason.")] = False,
) -> None:
    """Print each row of the paper's tables beside your runs of its recipe, in Markdown."""
    from lisa_models.analysis.tables import paper_tables, place, read_runs

    tables = paper_tables()
    others = place(read_runs(folders or []), tables)
    if as_json:
        rows = {title: [_row_record(row) for row in table] for title, table in tables.items()}
        apart = [_run_record(run) | {"reasons": reasons} for run, reasons in others]
        print(json.dumps({"tables": rows, "other_runs": apart}, indent=2))
        return
    for title, table in tables.items():
        lines = [line for row in table for line in _lines(row)]
        _print(f"{title}: {' / '.join(table[0].paper)}", _HEADER, lines)
    if others:
        lines = [[_scores(run), _described(run), _some(reasons)] for run, reasons in others]
        _print("Runs that cannot be compared with the paper", ["Score", "Run", "Why"], lines)
    every = [row for table in tables.values() for row in table]
    finished = sum(any(run.done >= run.total for run in row.runs) for row in every)
    print(f"{finished} of the paper's {len(every)} rows have a finished run.")


def _lines(row: "Row") -> list[list[str]]:
    start = [row.method, row.model.removeprefix("lisa_"), row.attention, _figures(row.paper.values())]
    ours = [[_figures(map(run.scores.get, row.paper)), _described(run)] for run in row.runs]
    return [start + end for end in ours or [["", "not yet run"]]]


def _figures(values: Iterable[float | None]) -> str:
    return " / ".join("-" if value is None else f"{round(value, 2)}" for value in values)


def _scores(run: "Run") -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in run.scores.items() if not name[-2:].isdigit())


def _described(run: "Run") -> str:
    state = "" if run.done >= run.total else f", unfinished at {run.unit} {run.done} of {run.total}"
    return f"{run.folder}{state}, {run.source}"


def _some(reasons: list[str]) -> str:
    rest = f"; and {len(reasons) - _REASONS_SHOWN} more" if len(reasons) > _REASONS_SHOWN else ""
    return "; ".join(reasons[:_REASONS_SHOWN]) + rest


def _print(title: str, header: list[str], lines: list[list[str]]) -> None:
    cells = [[printable(text).replace("|", r"\|") for text in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = len(header[-1])  # one long path would widen every line
    cells.insert(1, ["-" * width for width in widths])
    rows = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
    print(f"## {title}\n", *rows, "", sep="\n")


def _row_record(row: "Row") -> dict[str, Any]:
    return vars(row) | {"recipe": row.recipe.name, "runs": [_run_record(run) for run in row.runs]}


def _run_record(run: "Run") -> dict[str, Any]:
    names = ("scores", "done", "total", "unit", "source")
    return {"folder": str(run.folder), **{name: getattr(run, name) for name in names}}
