"""Output folders: one owner at a time, and files that survive a kill at any moment."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from filelock import FileLock, Timeout

from lisa_models.errors import InputError
from lisa_models.runtime.files import atomic_write, verify_archive

Settings = TypeVar("Settings")
FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.pt"
LOCK_FILE = ".lock"
# The loader workers of a killed run inherit its lock, and take up to 5 s to notice and exit.
LOCK_WAIT_SECONDS = 8.0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes out. A lock ends with its process, however that ends."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --output a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK_FILE).acquire(timeout=LOCK_WAIT_SECONDS)
    except Timeout:
        raise InputError(
            f"another process is writing to {folder}. Stop it, or choose another --output."
        ) from None
    with held:
        yield


class RunFolder(Generic[Settings]):
    """Holds work that can be resumed: its settings come first, then each checkpoint, then the results."""

    command: str
    settings_file: str
    result_files: tuple[str, ...]

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def numbered(cls, base: Path, resume: bool) -> Self:
        """The first of `base`, `base-2`, `base-3`… that can be made; to resume, the last that holds a run."""
        names = itertools.chain([base.name], (f"{base.name}-{number}" for number in itertools.count(2)))
        latest = None
        while True:
            candidate = cls(base.with_name(next(names)))
            if resume and latest and not candidate.path.exists():
                return latest
            try:
                candidate.path.mkdir(parents=True)  # of runs that start together, one succeeds
            except FileExistsError:
                latest = candidate if candidate.holds_run() else latest
            else:
                (candidate.path / LOCK_FILE).touch()
                return candidate

    def holds_run(self) -> bool:
        return self._holds(self.settings_file, CHECKPOINT_FILE, *self.result_files)

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Keep other processes out, and refuse a folder in which going on would overwrite something."""
        self._refuse_overwriting(resume)
        # `numbered` leaves a lock file in the folder that it makes.
        created = not self.path.exists() or (self.path.is_dir() and os.listdir(self.path) == [LOCK_FILE])
        is_ours = False
        try:
            with locked(self.path):
                is_ours = True
                self._refuse_overwriting(resume)  # a run may have come and gone while we waited
                if not resume and self.load_settings():  # of a run that ended before it saved anything
                    (self.path / self.settings_file).unlink()
                yield
        finally:
            if created and is_ours and not self.holds_run():
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()

    def save_settings(self, settings: Any) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(settings)}
        # Named after its first settings, so that equal runs write equal files.
        content["run_id"] = self._run_id() or hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
        with atomic_write(self.path / self.settings_file) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    def load_settings(self) -> Settings | None:
        if (content := self._read_settings()) is None:
            return None
        content.pop("run_id", None)
        try:
            return self._parse_settings(content)
        except (KeyError, TypeError) as error:
            raise self._damaged(self.path / self.settings_file, error) from None

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with atomic_write(self.path / CHECKPOINT_FILE) as file:
            torch.save({"format_version": FORMAT_VERSION, "run_id": self._run_id(), **state}, file)

    def load_checkpoint(self) -> dict[str, Any] | None:
        def parse(path: Path) -> Any:
            verify_archive(path)
            return torch.load(path, "cpu", weights_only=True)

        state = self._load(CHECKPOINT_FILE, parse)
        if state and (own := state.pop("run_id", None)) and own != self._run_id():
            raise InputError(
                f"{self.path / CHECKPOINT_FILE} is from another run than the {self.settings_file} beside it. "
                "Restore both from the same run."
            )
        return state

    def _read_settings(self) -> dict[str, Any] | None:
        return self._load(self.settings_file, lambda path: json.loads(path.read_bytes()))

    def _run_id(self) -> str | None:
        """The first release wrote none."""
        return (self._read_settings() or {}).get("run_id")

    def _parse_settings(self, content: dict[str, Any]) -> Settings:
        raise NotImplementedError

    def _holds(self, *names: str) -> bool:
        return any((self.path / name).exists() for name in names)

    def _refuse_overwriting(self, resume: bool) -> None:
        if not self._holds(CHECKPOINT_FILE, *self.result_files):
            return
        if not self._holds(self.settings_file) or (
            self._holds(*self.result_files) and not self._holds(CHECKPOINT_FILE)
        ):
            raise InputError(
                f"{self.path} holds another run or model, without the {self.settings_file} and "
                f"{CHECKPOINT_FILE} that resuming needs. Choose another --output."
            )
        if not resume:
            raise InputError(
                f"{self.path} holds another run. Add --resume to go on with it, or choose another --output."
            )

    def _load(self, name: str, parse: Callable[[Path], Any]) -> dict[str, Any] | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            content = parse(path)
            version = content.pop("format_version")
        except (InputError, MemoryError):
            raise
        except Exception as error:  # torch.load raises many types on a damaged file
            raise self._damaged(path, error) from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade lisa-models."
            )
        return content

    def _damaged(self, path: Path, error: Exception) -> InputError:
        return InputError(
            f"{path} is damaged or is not from {self.command} ({type(error).__name__}). "
            "Restore it, or move it away."
        )
