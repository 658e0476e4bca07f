"""The `mhla` command. SciPy and scikit-learn are imported inside the commands, so that help is quick."""

import csv
import io
import json
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from . import DEFAULT_MAX_CELLS, DEFAULT_MAX_STEPS, DEFAULT_MEMORY_LIMIT_GB, InputError
from ._data import check_labels, dtype_epsilon
from ._files import array_names, read_arrays, read_sequences, replacing
from ._table import Layout, Samples, is_table, read_table
from .experiments import Name

if TYPE_CHECKING:
    from .certificate import Certificate

app = typer.Typer(
    help="Learn one layer of multi-head linear attention exactly, certify it, and run machines through it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

LOG_SECONDS = 30.0
# What --compress may change, by the epsilon of float64, float32 and float16 data.
_TOLERANCES = {2**-52: 1e-9, 2**-23: 1e-5, 2**-10: 2e-3}


class Solver(StrEnum):
    qr = "qr"
    gram = "gram"


Data = Annotated[
    Path,
    typer.Argument(
        help="A .csv with one row for each token; "
        "or an .npz of X (N, tokens, width), y (N, outputs) to fit, and lengths (N) if X is padded."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
SolverChoice = Annotated[Solver, typer.Option(help="gram is faster, but squares the condition number.")]
MemoryLimit = Annotated[float, typer.Option(help="Refuse a width whose solver would need more.")]

_for_table = partial(typer.Option, rich_help_panel="For a table")
Label = Annotated[list[str] | None, _for_table(help="A column to predict. Repeat it for more.")]
Column = Annotated[list[str] | None, _for_table(help="A column of the token; by default, all the others.")]
SequenceColumn = Annotated[str | None, _for_table(help="The column that says which sequence a row is in.")]
Window = Annotated[int | None, _for_table(help="Make a sequence of every run of this many rows.", min=1)]
Ahead = Annotated[int, _for_table(help="Take a window's label from this many rows after it.", min=0)]
Constant = Annotated[bool, _for_table("--constant", help="Append 1 to each token, as the layer has no bias.")]


@app.command()
def fit(
    data: Data,
    out: Annotated[Path | None, typer.Option(help="Save the model here, for MHLA.load.")] = None,
    ridge: Annotated[float, typer.Option(help="Penalty on the squared norm of the weights.")] = 0.0,
    compress: Annotated[bool, typer.Option("--compress", help="Search for fewer heads.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(help="--compress's relative change: 1e-9, 1e-5 on float32 data, or 2e-3 on float16."),
    ] = None,
    solver: SolverChoice = Solver.qr,
    memory_limit_gb: MemoryLimit = DEFAULT_MEMORY_LIMIT_GB,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    label: Label = None,
    column: Column = None,
    sequence: SequenceColumn = None,
    window: Window = None,
    ahead: Ahead = 0,
    constant: Constant = False,
) -> None:
    """Fit the best layer to labelled sequences, and certify them."""
    from .regressor import MHLARegressor

    if tolerance is not None and not compress:
        raise InputError("--tolerance applies only to --compress; add that flag")
    _check_output(out, overwrite, inputs=[data])
    if is_table(data) and not label:
        raise InputError(f"say which column of {data} to predict, with --label NAME")
    with showing_progress("fitting"):
        layout = Layout(label or [], column or [], sequence, window, ahead, constant)
        table = _read_if_table(data, layout, memory_limit_gb)
        X, y = table.labelled() if table else (read_sequences(data), read_arrays(data, "y")[0])
        regressor = MHLARegressor(solver=solver.value, ridge=ridge, memory_limit_gb=memory_limit_gb).fit(X, y)
        model = regressor.model_
        if compress:
            if tolerance is None:
                tolerance = _TOLERANCES[max(regressor._summary.data_epsilon, dtype_epsilon(y.dtype))]
            scales = regressor._summary.coordinate_scales()[0]
            model = model.compress(tolerance=tolerance, scales=np.where(scales > 0, scales, 1))
        loss, relative_loss = _losses(model.predict(X), y)
        report = {
            "heads": model.heads,
            "outputs": model.outputs,
            "train_loss": loss,
            "relative_train_loss": relative_loss,
            **_certificate_report(regressor.certify(), table),
        }
    if out:
        model._save(out, table.layout.to_arrays() if table else {})
    _print_report(report | {"model": out and str(out)}, as_json)


@app.command()
def predict(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A model from `mhla fit --out`.")],
    data: Annotated[
        Path,
        typer.Argument(
            help="A .csv with the columns that the model was fitted to; "
            "or an .npz of X, lengths if X is padded, and y to score the predictions."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="Save the predictions as .npy, .csv, or y in an .npz, not printing them."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Give a saved layer's output for each sequence, and its loss if there are labels."""
    from .model import MHLA

    _check_output(out, overwrite, inputs=[model_file, data])
    if out and out.suffix.lower() not in (".npy", ".npz", ".csv"):
        raise InputError(f"--out is {out}; its name must end in .npy, .npz or .csv")
    with showing_progress("predicting"), np.errstate(over="ignore", invalid="ignore"):
        model = MHLA.load(model_file)
        table = read_table(data, Layout.of_model(model_file), predicting=True) if is_table(data) else None
        predictions = model.predict(table.X if table else read_sequences(data))
    if len(overflowed := np.flatnonzero(~np.isfinite(predictions).all(axis=1))):
        where = f"line {table.lines[overflowed[0]]}" if table else f"X[{overflowed[0]}]"
        raise InputError(f"the output for {where} overflows; use the units of the fitted data")
    report: dict[str, Any] = {"n_samples": len(predictions), "outputs": model.outputs}
    if not table and len(predictions) and "y" in array_names(data):
        y = check_labels(read_arrays(data, "y")[0], len(predictions))
        report["loss"], report["relative_loss"] = _losses(predictions, y)
    if table and (known := ~np.isnan(table.y).any(axis=1)).any():
        report["n_labelled"] = int(known.sum())
        report["loss"], report["relative_loss"] = _losses(predictions[known], table.y[known])
    if out:
        with replacing(out) as file:
            if out.suffix.lower() == ".csv":
                file.write(_as_csv(predictions, table).encode())
            elif out.suffix.lower() == ".npz":
                np.savez(file, y=predictions)
            else:
                np.save(file, predictions)
        _print_report(report | {"out": str(out)}, as_json)
    elif as_json:
        lines = {"lines": table.lines.tolist()} if table else {}
        _print_report(report | lines | {"predictions": predictions.tolist()}, as_json)
    else:
        sys.stdout.write(_as_csv(predictions, table))
        if "loss" in report:
            print("loss {loss:.3g}, relative loss {relative_loss:.3g}".format(**report), file=sys.stderr)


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
    label: Label = None,
    column: Column = None,
    sequence: SequenceColumn = None,
    window: Window = None,
    ahead: Ahead = 0,
    constant: Constant = False,
) -> None:
    """Check whether the sequences determine the layer that labels them."""
    from .certificate import certify

    _check_output(counterexample, overwrite, folder=True)
    with showing_progress("certifying"):
        layout = Layout(label or [], column or [], sequence, window, ahead, constant)
        table = _read_if_table(data, layout, memory_limit_gb)
        X = table.labelled()[0] if table else read_sequences(data)
        certificate = certify(X, solver=solver.value, memory_limit_gb=memory_limit_gb)
        example = certificate.counterexample() if counterexample else None
    written = None
    if counterexample and example:
        example.first.save(counterexample / "first.npz")
        example.second.save(counterexample / "second.npz")
        with replacing(counterexample / "sequence.npy") as file:
            np.save(file, example.sequence)
        written = str(counterexample)
    _print_report(_certificate_report(certificate, table) | {"counterexample": written}, as_json)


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
    from .machines._drawing import history_figure, history_text
    from .machines.turing import run_turing

    _check_output(plot, overwrite)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot is {plot}; its name must end in .png, .svg or .pdf")
    symbols = _parse_tape(tape)
    with showing_progress() as progress:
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
    if as_json:
        fields = ("steps", "ones", "outcome", "tokens", "width", "heads")
        print(json.dumps({name: getattr(run, name) for name in fields} | {"cells": len(run.initial_tape)}))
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
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if any, keeping its trials.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Rerun one of the paper's experiments, and write results.json and figure.png."""
    from .experiments._runner import run_experiment

    if paper and quick:
        raise InputError("--paper and --quick are different sizes; choose one")
    if resume and overwrite:
        raise InputError("--resume keeps the earlier trials and --overwrite discards them; choose one")
    size = "paper" if paper else "quick" if quick else "default"
    out = out or Path("runs/mhla", name if size == "default" else f"{name}-{size}")
    if (out / "results.json").exists() and not (resume or overwrite):
        raise InputError(f"{out} already exists; choose another name, or pass --resume or --overwrite")
    _check_output(out, overwrite or resume, folder=True)
    with showing_progress() as progress:
        summary = run_experiment(name, size, out, seed, seeds, progress, resume=resume)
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
    from . import _benchmark

    with showing_progress() as progress:
        rows = [timing._asdict() for timing in progress.track(_benchmark.benchmark(full), description="fits")]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        sys.exit(f"error: out of memory{detail}. Use a smaller width or less data, or allow more memory")


@contextmanager
def showing_progress(activity: str | None = None) -> Iterator[Progress]:
    """A bar on a terminal, and an occasional line in a log. An `activity` has no steps to count."""
    console, finished = Console(stderr=True), threading.Event()
    counts = [] if activity else [MofNCompleteColumn()]
    columns = (*Progress.get_default_columns()[:2], *counts, TimeElapsedColumn())

    def log() -> None:
        while not console.is_terminal and not finished.wait(LOG_SECONDS):
            for task in progress.tasks:
                done = f"{task.completed:,.0f}/{task.total:,.0f}, " if task.total else ""
                console.out(f"{task.description}: {done}{task.elapsed or 0:.0f} s so far")

    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        if activity:
            progress.add_task(activity, total=None)
        threading.Thread(target=log, daemon=True).start()
        try:
            yield progress
        finally:
            finished.set()


def _check_output(
    path: Path | None, overwrite: bool, *, folder: bool = False, inputs: Sequence[Path] = ()
) -> None:
    if path is None or not path.exists():
        return
    if any(map(path.samefile, inputs)):
        raise InputError(f"--out is the input {path}, which is never replaced; choose another name")
    if path.is_dir() != folder:
        raise InputError(f"{path} is a {'file' if folder else 'folder'}; choose another name")
    if not overwrite and (not folder or any(path.iterdir())):
        raise InputError(f"{path} already exists; choose another name or pass --overwrite")


def _read_if_table(data: Path, layout: Layout, memory_limit_gb: float) -> Samples | None:
    if is_table(data):
        return read_table(data, layout, memory_limit_gb=memory_limit_gb)
    if given := [name for name, value in vars(layout).items() if value]:
        raise InputError(f"--{given[0]} applies only to a table, whose name ends in .csv, .tsv or .txt")
    return None


def _certificate_report(certificate: "Certificate", table: Samples | None) -> dict[str, Any]:
    report = certificate.to_dict()
    if not table:
        return report
    if certificate.identifiable and certificate.condition_number * table.rounding > 1:
        report["reason"] += (
            " But rounding to the table's digits could alone have given that rank; "
            "unless its numbers are exact, write them with more digits."
        )
    return {"columns": table.layout.column, **report}


def _as_csv(predictions: np.ndarray, table: Samples | None) -> str:
    """A table's predictions get a header, and the line on which each sequence ends."""
    text = io.StringIO()
    if table:
        header = ["line", *(f"predicted {name}" for name in table.layout.label)]
        csv.writer(text, lineterminator="\n").writerow(header)
        predictions = np.column_stack([table.lines, predictions])
    np.savetxt(text, predictions, fmt="%.17g", delimiter=",")
    return text.getvalue()


def _parse_tape(text: str) -> list[int]:
    text = text.strip()
    symbols = re.split(r"\s*,\s*|\s+", text.rstrip(",")) if re.search(r"[,\s]", text) else list(text)
    for cell, symbol in enumerate(symbols):
        if not symbol.isdecimal():
            raise InputError(f"tape[{cell}] is {symbol!r}; write symbols as numbers, as in 1011 or 1,0,12")
    return [int(symbol) for symbol in symbols]


def _losses(predictions: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The mean of ‖f − y‖², and its ratio to the mean of ‖y‖²."""
    labels = y.astype(float).reshape(len(y), -1)
    if labels.shape != predictions.shape:
        raise InputError(
            f"y has {labels.shape[1]} outputs, but the model has {predictions.shape[1]}; "
            "check that it is the right model, or leave y out"
        )
    loss = float(np.mean(np.sum((predictions - labels) ** 2, axis=1)))
    return loss, loss / (float(np.mean(np.sum(labels**2, axis=1))) or 1.0)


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
    if "reason" in report:
        print(report["reason"])


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = Table(*(name.replace("_", " ") for name in rows[0]), box=None)
    for row in rows:
        table.add_row(*map(_format, row.values()))
    Console().print(table)
