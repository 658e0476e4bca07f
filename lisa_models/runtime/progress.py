"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich.console import Console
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
    """Use it as a context manager to show bars. A log gets a line in their place, now and then."""

    def __init__(self, quiet: bool = False) -> None:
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
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to take in the pauses for validation
        )
        self._draws_bars = False
        self._last_message = monotonic()

    def __enter__(self) -> "Reporter":
        self._draws_bars = self._console.is_interactive
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_drawing()
        self._draws_bars = False

    def say(self, message: str) -> None:
        self._console.print(printable_message(message), soft_wrap=True)
        self._last_message = monotonic()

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
        started = monotonic()

        def show(completed: int) -> None:
            self._bars.update(task, completed=completed)
            now = monotonic()
            if not self._draws_bars and now - self._last_message >= LOG_SECONDS and done < completed < total:
                left = (now - started) / (completed - done) * (total - completed)
                self.say(f"{description}: {completed:,}/{total:,}, {format_duration(left)} left")

        if self._draws_bars:
            self._bars.start()
        try:
            yield show
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:  # an empty display would keep wiping the command's sign of life
                self._stop_drawing()

    def _stop_drawing(self) -> None:
        if self._draws_bars:
            self._bars.stop()


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
