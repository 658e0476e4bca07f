"""Printing one result for each file, as they come."""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines

if TYPE_CHECKING:
    from lisa_models.runtime.progress import Reporter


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
