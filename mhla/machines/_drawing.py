"""A run's tape history, with time going down, for the terminal or as a figure."""

from string import ascii_uppercase
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from .turing import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LINES = 120
_MAX_PIXEL_ROWS = 2000


def history_text(run: Run, named_states: int, columns: int) -> Text:
    """One line a step: its number, the state and the tape, with the head's cell in brackets."""
    times, cells, positions = _times(run, _MAX_LINES), _used_cells(run), run.positions()
    tapes = run.tapes(times)
    digits, margin = len(str(tapes.max())), len(str(run.steps))
    shown = cells[:: -(-len(cells) // max(1, (columns - margin - 4) // (digits + 1)))]
    text = Text()
    for time, tape in zip(times, tapes, strict=True):
        state = run.history[time - 1].state if time else 0
        text.append(f"{time:>{margin}} {ascii_uppercase[state] if state < named_states else '-'} ", "dim")
        head = (positions[time] - shown.start) // shown.step
        brackets = {head: "[", head + 1: "]"} if positions[time] in cells else {}  # it may have left the tape
        for index, symbol in enumerate(tape[shown]):
            text.append(brackets.get(index, " "), "bold red")
            text.append(f"{symbol or '.':>{digits}}", f"bold color({2 + symbol % 5})" if symbol else "dim")
        text.append(brackets.get(len(shown), "") + "\n", "bold red")
    if len(times) <= run.steps or shown.step > 1:
        text.append(
            f"Shown: {len(times)} of {run.steps + 1} tapes, {len(shown)} of {len(cells)} cells.\n", "dim"
        )
    return text


def history_figure(run: Run) -> "Figure":
    from matplotlib.figure import Figure

    times, cells = _times(run, _MAX_PIXEL_ROWS), _used_cells(run)
    tapes = run.tapes(times)[:, cells]
    figure = Figure(figsize=(4, 5), layout="constrained")
    axes = figure.subplots()
    extent = (cells[0] - run.start - 0.5, cells[-1] - run.start + 0.5, run.steps + 0.5, -0.5)
    axes.imshow(
        tapes,
        cmap="Blues",
        vmin=0,
        vmax=1.3 * max(1, tapes.max()),
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    axes.plot(run.positions()[times] - run.start, times, color="tab:orange", linewidth=1, label="head")
    axes.set(xlabel="cell", ylabel="step", title=f"{run.steps:,} steps, {run.ones:,} ones")
    axes.locator_params(integer=True)
    axes.legend(loc="upper left")
    return figure


def _times(run: Run, most: int) -> list[int]:
    return np.linspace(0, run.steps, min(most, run.steps + 1)).round().astype(int).tolist()


def _used_cells(run: Run) -> range:
    used = np.concatenate([run.positions(), np.flatnonzero(run.initial_tape)])
    return range(max(0, used.min()), min(len(run.initial_tape), used.max() + 1))
