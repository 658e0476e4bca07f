"""The `mhla` command."""

import json
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from . import _benchmark
from ._data import is_coarse
from ._files import read_dataset, replacing
from ._solver import DEFAULT_MEMORY_LIMIT_GB
from .certificate import certify
from .errors import InputError
from .experiments._runner import Name, Size, run_experiment
from .machines._drawing import history_figure, history_text
from .machines.turing import DEFAULT_MAX_CELLS, DEFAULT_MAX_STEPS, run_turing
from .regressor import MHLARegressor

app = typer.Typer(
    help="Learn one layer of multi-head linear attention exactly, certify it, and run machines through it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Solver(StrEnum):
    qr = "qr"
    gram = "gram"


Data = Annotated[
    Path,
    typer.Argument(
        help="An .npz of X (N, tokens, width), y (N, outputs) to fit, and lengths (N) if X is padded."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
SolverChoice = Annotated[Solver, typer.Option(help="gram is faster, but squares the condition number.")]
MemoryLimit = Annotated[float, typer.Option(help="Refuse a width whose solver would need more.")]


@app.command()
def fit(
    data: Data,
    out: Annotated[Path | None, typer.Option(help="Save the model here, for MHLA.load.")] = None,
    ridge: Annotated[float, typer.Option(help="Penalty on the squared norm of the weights.")] = 0.0,
    compress: Annotated[bool, typer.Option("--compress", help="Search for fewer heads.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative change that --compress may make: 1e-9, or 1e-5 on float32 data."),
    ] = None,
    solver: SolverChoice = Solver.qr,
    memory_limit_gb: MemoryLimit = DEFAULT_MEMORY_LIMIT_GB,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Fit the best layer to labelled sequences, and certify them."""
    if out and out.resolve() == data.resolve():
        raise InputError(f"--out is the data file {data}, which is never replaced; choose another name")
    if tolerance is not None and not compress:
        raise InputError("--tolerance applies only to --compress; add that flag")
    _check_output(out, overwrite)
    X, y = read_dataset(data, labelled=True)
    assert y is not None
    regressor = MHLARegressor(solver=solver.value, ridge=ridge, memory_limit_gb=memory_limit_gb).fit(X, y)
    model = regressor.model_
    if compress:
        if tolerance is None:
            rounded = any(is_coarse(np.asarray(part).dtype) for part in (next(iter(X)), y))
            tolerance = 1e-5 if rounded else 1e-9
        scales = regressor._summary.coordinate_scales()[0]
        model = model.compress(tolerance=tolerance, scales=np.where(scales > 0, scales, 1))
    labels = np.asarray(y, dtype=float).reshape(-1, model.outputs)
    loss = float(np.mean(np.sum((model.predict(X) - labels) ** 2, axis=1)))
    report = {
        "heads": model.heads,
        "outputs": model.outputs,
        "train_loss": loss,
        "relative_train_loss": loss / (float(np.mean(np.sum(labels**2, axis=1))) or 1.0),
        **regressor.certify().to_dict(),
    }
    if out:
        model.save(out)
    _print_report(report | {"model": out and str(out)}, as_json)


@app.command("certify")
def certify_file(
    data: Data,
    counterexample: Annotated[
        Path | None,
        typer.Option(help="On failure, write first.npz, second.npz and sequence.npy to this folder."),
    ] = None,
    solver: SolverChoice = Solver.qr,
    memory_limit_gb: MemoryLimit = DEFAULT_MEMORY_LIMIT_GB,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Check whether the sequences determine the layer that labels them."""
    _check_output(counterexample, overwrite, folder=True)
    X, _ = read_dataset(data, labelled=False)
    certificate = certify(X, solver=solver.value, memory_limit_gb=memory_limit_gb)
    written = None
    if counterexample and (example := certificate.counterexample()):
        example.first.save(counterexample / "first.npz")
        example.second.save(counterexample / "second.npz")
        with replacing(counterexample / "sequence.npy") as file:
            np.save(file, example.sequence)
        written = str(counterexample)
    _print_report(certificate.to_dict() | {"counterexample": written}, as_json)


@app.command()
def turing(
    machine: Annotated[
        str, typer.Argument(help="In the busy-beaver standard format, such as 1RB1LB_1LA1RZ.")
    ],
    tape: Annotated[str, typer.Option(help="The input under and right of the head: 1011, or 1,0,12.")] = "",
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="Make the layer print the whole tape at every step.")
    ] = False,
    max_steps: Annotated[int, typer.Option(min=0, help="Stop after this many steps.")] = DEFAULT_MAX_STEPS,
    max_cells: Annotated[int, typer.Option(min=1, help="The largest window of tape.")] = DEFAULT_MAX_CELLS,
    plot: Annotated[Path | None, typer.Option(help="Also draw the history to a .png, .svg or .pdf.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Run a Turing machine through one attention layer, and draw its tape's history."""
    _check_output(plot, overwrite)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot is {plot}; its name must end in .png, .svg or .pdf")
    symbols = _parse_tape(tape)
    with _progress() as progress:
        task = progress.add_task("steps", total=max_steps)
        run = run_turing(
            machine,
            symbols,
            snapshot=snapshot,
            max_steps=max_steps,
            max_cells=max_cells,
            on_step=lambda steps: progress.update(task, completed=steps),
        )
    if plot:
        with replacing(plot) as file:
            history_figure(run).savefig(file, format=plot.suffix[1:].lower())
    cells = len(run.initial_tape)
    if as_json:
        fields = ("steps", "ones", "outcome", "tokens", "width", "heads")
        print(json.dumps({name: getattr(run, name) for name in fields} | {"cells": cells}))
        return
    console = Console()
    console.print(history_text(run, machine.count("_") + 1, console.width), end="")
    ending = {
        "halted": "Halted",
        "step_limit": "Reached --max-steps",
        "out_of_tape": "Ran past --max-cells",
    }[run.outcome]
    print(f"{ending} at step {run.steps:,}. Ones: {run.ones:,}.")
    print(f"One layer of {run.heads} heads and width {run.width:,} generated {run.tokens:,} tokens.")


@app.command()
def experiment(
    name: Annotated[Name, typer.Argument(help="The experiment to run.")],
    out: Annotated[Path | None, typer.Option(help="The results folder; runs/mhla/NAME by default.")] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Use the paper's sizes, which take far longer.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="A check of a few seconds, too small to read.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="The first seed.")] = 0,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds to run.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Rerun one of the paper's experiments, and write results.json and figure.png."""
    if paper and quick:
        raise InputError("--paper and --quick are different sizes; choose one")
    size: Size = "paper" if paper else "quick" if quick else "default"
    out = out or Path("runs/mhla", name if size == "default" else f"{name}-{size}")
    _check_output(out, overwrite, folder=True)
    with _progress() as progress:
        summary = run_experiment(name, size, out, seed, seeds, progress)
    _print_table(summary)
    print(f"Wrote {out / 'results.json'} and {out / 'figure.png'}")


@app.command()
def benchmark(
    full: Annotated[
        bool, typer.Option("--full", help="Add the literal SVD at width 8 (a minute more).")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time the solver against the literal algorithm, in CPU seconds on one thread."""
    with _progress() as progress:
        timings = list(progress.track(_benchmark.benchmark(full), description="fits"))
    default = {(timing.width, timing.samples): timing.seconds for timing in timings if timing.method == "qr"}
    rows = [
        timing._asdict() | {"times_qr": timing.seconds / default.get(timing[:2], timing.seconds)}
        for timing in timings
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


def _check_output(path: Path | None, overwrite: bool, *, folder: bool = False) -> None:
    if path is None or not path.exists():
        return
    if path.is_dir() != folder:
        raise InputError(f"{path} is a {'file' if folder else 'folder'}; choose another name")
    if not overwrite and (not folder or any(path.iterdir())):
        raise InputError(f"{path} already exists; choose another name or pass --overwrite")


def _parse_tape(text: str) -> list[int]:
    text = text.strip()
    symbols = re.split(r"\s*,\s*|\s+", text.rstrip(",")) if re.search(r"[,\s]", text) else list(text)
    for cell, symbol in enumerate(symbols):
        if not symbol.isdecimal():
            raise InputError(f"tape[{cell}] is {symbol!r}; write symbols as numbers, as in 1011 or 1,0,12")
    return [int(symbol) for symbol in symbols]


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _format(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 100 <= value < 1e5 else f"{value:.3g}"
    return "" if value is None else str(value)


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        if name != "reason" and value is not None:
            print(f"{name:<20} {_format(value)}")
    print(report["reason"])


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = Table(*(name.replace("_", " ") for name in rows[0]), box=None)
    for row in rows:
        table.add_row(*map(_format, row.values()))
    Console().print(table)
