"""A run's output folder: one owner at a time, and files that survive a kill at any moment."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from lisa_models.errors import InputError
from lisa_models.runtime.files import CURVES_FILE, SETTINGS_FILE, atomic_write, verify_archive
from lisa_models.storage.repository import CONFIG_FILE, WEIGHTS_FILE
from lisa_models.training.recipe import Recipe

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.pt"
METRICS_FILE = "metrics.csv"
LOCK_FILE = ".lock"
# The loader workers of a killed run inherit its lock, and take up to 5 s to notice and exit.
LOCK_WAIT_SECONDS = 8.0


@dataclass(frozen=True)
class RunSettings:
    """What a run was started with: enough to go on with it, whatever has become of its `init`."""

    recipe: Recipe
    images: dict[str, str]  # a fingerprint of each split
    model: dict[str, Any]  # its name and options
    preprocessing: dict[str, Any]
    origin: dict[str, Any] = field(default_factory=dict)  # `init`'s licence, and any teacher
    # The defaults are what runs did before these were recorded.
    piece_size: int | None = None  # the most images in one pass, if not the whole batch
    crop_aspect: float = 1.0
    split: str = "position"  # or "content": what decides whether an image is held out


class RunFolder:
    """Settings are written first, then each checkpoint, then the results that derive from it."""

    command = "lisa train"
    settings_file = SETTINGS_FILE
    result_files: tuple[str, ...] = (CONFIG_FILE, WEIGHTS_FILE, METRICS_FILE, CURVES_FILE)

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def numbered(cls, base: Path, resume: bool) -> "RunFolder":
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
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --output a folder.")
        self._refuse_overwriting(resume)
        created = not self.path.exists() or os.listdir(self.path) == [LOCK_FILE]  # as `numbered` leaves it
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE)
        try:
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(
                f"another process is writing to {self.path}. Stop it, or choose another --output."
            ) from None
        try:
            self._refuse_overwriting(resume)  # a run may have come and gone while we waited
            if not resume and self.load_settings():  # of a run that ended before it saved anything
                (self.path / self.settings_file).unlink()
            yield
        finally:
            lock.release()
            if created and not self.holds_run():
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()

    def save_settings(self, settings: Any) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(settings)}
        # Named after its first settings, so that equal runs write equal files.
        content["run_id"] = self._run_id() or hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
        with atomic_write(self.path / self.settings_file) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    def load_settings(self) -> RunSettings | None:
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

    def _parse_settings(self, content: dict[str, Any]) -> Any:
        return RunSettings(Recipe(**content.pop("recipe")), **content)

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
