"""Signs of life from a long command: a bar on a terminal, and an occasional line in a log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

LOG_INTERVAL = 30.0  # seconds


@contextmanager
def showing_progress(activity: str | None = None) -> Iterator[Progress]:
    """An `activity` is a task that has no steps to count."""
    console = Console(stderr=True)
    counts = [] if activity else [MofNCompleteColumn()]
    columns = (*Progress.get_default_columns()[:2], *counts, TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    if activity:
        progress.add_task(activity, total=None)
    finished = threading.Event()

    def log() -> None:
        while not console.is_terminal and not finished.wait(LOG_INTERVAL):
            for task in progress.tasks:
                done = f"{task.completed:,.0f} of {task.total:,.0f}, " if task.total else ""
                console.out(f"{task.description}: {done}{task.elapsed or 0:.0f} s")

    threading.Thread(target=log, daemon=True).start()
    try:
        with progress:
            yield progress
    finally:
        finished.set()
