"""Messages and progress. They go to standard error, which leaves standard output to results."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from lisa_models.runtime.printing import printable, printable_message

Item = TypeVar("Item")
LOG_SECONDS = 30.0


class Reporter:
    """Shows that work goes on, for as long as it is open as a context manager.

    A terminal gets the open bars, or else `activity` with its time so far. A log gets the same as a line,
    after every `LOG_SECONDS` of silence. Print results after the block, or they are drawn over.
    """

    def __init__(self, quiet: bool = False, activity: str = "Working") -> None:
        # File and class names are text, whatever brackets and colons they hold.
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("so far,"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            speed_estimate_period=600,  # long enough to take in the pauses for validation
            get_time=monotonic,
        )
        self._activity = printable(activity)
        self._started = self._last_message = monotonic()
        self._is_drawing = False
        self._on_exit = ExitStack()

    def __enter__(self) -> "Reporter":
        self._is_drawing = self._console.is_interactive
        if self._is_drawing:
            live = Live(
                console=self._console,
                get_renderable=self._display,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._on_exit.enter_context(live)
        else:
            closed = threading.Event()
            self._on_exit.callback(closed.set)
            threading.Thread(target=self._log_until, args=[closed], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_exit.close()
        self._is_drawing = False

    def say(self, message: str) -> None:
        self._last_message = monotonic()
        self._console.print(printable_message(message), soft_wrap=True)

    def track(self, items: Iterable[Item], description: str, total: int, done: int = 0) -> Iterator[Item]:
        """Yield the items, which are the last `total - done` of `total`, under a bar."""
        with self.bar(description, total, done) as show:
            for count, item in enumerate(items, done + 1):
                yield item
                show(count)

    @contextmanager
    def bar(self, description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """A bar, and the function that sets how much of it is done."""
        task = self._bars.add_task(printable(description), total=total, completed=done)

        def show(completed: int) -> None:
            self._bars.update(task, completed=completed)
            if completed < total:
                self._log_if_due()

        try:
            yield show
        finally:
            self._bars.remove_task(task)

    def _display(self) -> RenderableType:
        return self._bars if self._bars.tasks else self._status()

    def _status(self) -> str:
        if not (tasks := self._bars.tasks):
            return f"{self._activity}, {format_duration(monotonic() - self._started)} so far"
        task = tasks[-1]
        left = "" if task.time_remaining is None else f", {format_duration(task.time_remaining)} left"
        return f"{task.description}: {task.completed:,.0f}/{task.total:,.0f}{left}"

    def _log_until(self, closed: threading.Event) -> None:
        while not closed.wait(LOG_SECONDS / 10):
            self._log_if_due()

    def _log_if_due(self) -> None:
        if not self._is_drawing and monotonic() - self._last_message >= LOG_SECONDS:
            self.say(self._status())


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
