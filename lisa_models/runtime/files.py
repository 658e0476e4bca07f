"""Writing a file so that a kill at any moment loses nothing, and noticing damage to one."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lisa_models.errors import InputError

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
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error  # torch.save hides the cause
        if isinstance(cause, OSError) and cause.errno and cause.filename in (None, str(partial)):
            raise OSError(cause.errno, f"{cause.strerror}, so nothing was written to", str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def verify_archive(path: str | os.PathLike) -> None:
    """Check the CRCs in a file from `torch.save`, which `torch.load` does not."""
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":  # the older format has none
            return
        try:
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can leave them out
                fault = has_checksums and (part := archive.testzip()) and f"the checksum of {part} fails"
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            fault = str(error)
    if fault:
        raise InputError(f"{path} is damaged ({fault}). Restore it from a copy.")
