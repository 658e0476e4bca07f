"""Writing a file so that a kill at any moment loses nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

# A run's files, by which a search for pictures knows to pass over its folder.
SETTINGS_FILE, CURVES_FILE = "run.json", "curves.png"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """`path` keeps its old content until the new is complete; if `durable`, even through a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
