"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")


class Reporter:
    """Use it as a context manager to show bars. A log file gets the messages only."""

    def __init__(self, quiet: bool = False) -> None:
        # File and class names are text, whatever brackets and colons they hold.
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to take in the pauses for validation
        )

    def __enter__(self) -> "Reporter":
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def track(self, items: Iterable[Item], description: str, total: int, done: int = 0) -> Iterator[Item]:
        """Yield the items, which are the last `total - done` of `total`, under a bar."""
        with self.bar(description, total, done) as show:
            for count, item in enumerate(items, done + 1):
                yield item
                show(count)

    @contextmanager
    def bar(self, description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """A bar, and the function that sets how much of it is done."""
        task = self._bars.add_task(description, total=total, completed=done)
        try:
            yield lambda completed: self._bars.update(task, completed=completed)
        finally:
            self._bars.remove_task(task)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
