"""The folder that a run fills: which file belongs to which picture, and what may be skipped or replaced."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lisa_models.errors import InputError
from lisa_models.features.extractor import FORMAT_VERSION, Record
from lisa_models.features.feature_file import ENDING, read_record
from lisa_models.pictures.finding import COMPONENTS_ENDING, counted, mirrored_pictures
from lisa_models.runtime.output_folder import locked
from lisa_models.runtime.settings import changed_settings


class Job(NamedTuple):
    picture: Path
    name: str  # the picture's path below the folder that is mirrored
    target: Path


def find_jobs(given: Sequence[Path], output: Path, say: Callable[[str], None]) -> list[Job]:
    """`output` mirrors the deepest folder that holds all that was given, so no two pictures share a file."""
    if _as_unicode(str(output)) != str(output):
        raise InputError(f"{_as_unicode(str(output))} is not valid Unicode. Choose another --output.")
    jobs: dict[str, Job] = {}
    for spelled, picture in mirrored_pictures(given, output, (COMPONENTS_ENDING,), say).items():
        name = _as_unicode(spelled)
        if (first := jobs.setdefault(name, Job(picture, name, output / (name + ENDING))).picture) != picture:
            raise InputError(f"{first} and {picture} would share one file. Rename one.")
    return list(jobs.values())


def _as_unicode(name: str) -> str:
    """safetensors opens no other path, so a stray byte is spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def sha256_of(picture: Path) -> str:
    try:
        with picture.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {picture}: {error.strerror}") from None


class OutputFolder:
    def __init__(self, path: Path, settings: Record, overwrite: bool) -> None:
        self.path, self._settings, self._overwrite = path, settings, overwrite

    @contextmanager
    def claimed(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Keep other commands out, and refuse to leave features of two kinds in one folder."""
        with locked(self.path):
            self._refuse_mixing({job.target for job in jobs})
            yield

    def is_done(self, job: Job) -> bool:
        """False if the job's file may be written. Raises if something else is in its place."""
        if not job.target.exists():
            return False
        if not job.target.is_file():
            raise InputError(f"{job.target} is not a file. Move it, or choose another --output.")
        if (record := read_record(job.target)) is None:
            fault = "is damaged, or was not written by lisa features"
        elif difference := self._difference(record):
            fault = f"was made with {difference}"
        elif record["picture_sha256"] != sha256_of(job.picture):
            fault = f"was made from another picture than {job.picture} now holds"
        else:
            return True
        if not self._overwrite:
            raise InputError(f"{job.target} {fault}. Give --overwrite to replace it, or another --output.")
        return False

    def _refuse_mixing(self, targets: set[Path]) -> None:
        others = {
            path: difference
            for path in sorted(self.path.rglob(f"*{ENDING}"))
            if path.is_file() and (record := read_record(path)) and (difference := self._difference(record))
        }
        if left := [path for path in others if path not in targets]:
            raise InputError(
                f"{left[0]} was made with {others[left[0]]}, and this run would not replace it. "
                f"Choose another --output, or move away the {counted(len(left), 'file')} of that kind."
            )
        if others and not self._overwrite:
            path, difference = next(iter(others.items()))
            raise InputError(
                f"{path} was made with {difference}. Repeat those settings, choose another --output, "
                f"or give --overwrite to replace {counted(len(others), 'file')}."
            )

    def _difference(self, record: Record) -> str | None:
        if record["format_version"] != FORMAT_VERSION:
            return "another release of lisa-models"
        then = record["settings"]
        if then["model_sha256"] != self._settings["model_sha256"]:
            is_same_name = then["model"] == self._settings["model"]
            return f"another {'version of' if is_same_name else 'model,'} {then['model']}"
        now = self._settings | {"model": then["model"]}  # a model may be moved or renamed
        return changed_settings(then, now) or None
