"""A command's results. Names stay text: none can start a line of its own, or send a terminal a command."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lisa_models.errors import InputError

if TYPE_CHECKING:
    from lisa_models.runtime.progress import Reporter

# Control codes, line separators, the marks that reorder a line, and the bytes of a name that is not Unicode.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
CONTINUATION = "\n  "


def printable(text: object) -> str:
    """On one line, with Python's escapes for whatever would not be shown as itself."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_message(message: object) -> str:
    """A message may go on in indented lines. Any other line break comes from a name."""
    return CONTINUATION.join(map(printable, str(message).split(CONTINUATION)))


def print_lines(*lines: object) -> None:
    """A command's results, on standard output."""
    print(*map(printable, lines), sep="\n", flush=True)


class Result(NamedTuple):
    text: str  # what follows the file's name on its line
    fields: dict[str, Any]  # what follows "path" in its JSON record


def print_results(
    paths: Sequence[Path], results: Iterable[Result | InputError], as_json: bool, reporter: "Reporter"
) -> int:
    """Print a line for each path, or one JSON array. Returns the number of files that failed."""
    failures = printed = 0
    # On a terminal the results show the progress, and a bar would be drawn over them.
    with nullcontext() if sys.stdout.isatty() else reporter:
        try:
            for path, result in zip(paths, reporter.track(results, "Predicting", len(paths)), strict=True):
                if as_json:
                    print("," if printed else "[", flush=True)
                if isinstance(result, InputError):
                    failures += 1
                    reporter.say(f"error: {result}")
                printed += 1
                if as_json:
                    print(_record(path, result), end="\n]\n" if printed == len(paths) else "", flush=True)
                elif isinstance(result, Result):
                    print_lines(f"{path}: {result.text}")
        finally:
            if as_json and 0 < printed < len(paths):  # what a stopped command has printed still parses
                print("\n]", flush=True)
    return failures


def _record(path: Path, result: Result | InputError) -> str:
    fields = {"error": str(result)} if isinstance(result, InputError) else result.fields
    return textwrap.indent(json.dumps({"path": str(path), **fields}, indent=2), "  ")
