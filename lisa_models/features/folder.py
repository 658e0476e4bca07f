"""`lisa features`: the folder that it fills, what it may skip or replace there, and every picture in turn."""

import errno
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.features.extractor import FORMAT_VERSION, Extractor, Record
from lisa_models.features.options import Options
from lisa_models.pictures.finding import COMPONENTS_ENDING, counted, mirrored_pictures
from lisa_models.pictures.picture import principal_colours
from lisa_models.pictures.survey import survey
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.output_folder import locked
from lisa_models.runtime.progress import Reporter
from lisa_models.runtime.settings import changed_settings

ENDING = ".safetensors"
METADATA_KEY = "lisa_features"  # one key holds it all, because safetensors writes several in a random order
FITTED_PATCHES = 2**17  # more would not change the colours


def components_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(ENDING) + COMPONENTS_ENDING)


def write_features(path: Path, tensors: dict[str, Tensor], record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(record)}))
        components_path(path).unlink(missing_ok=True)  # it would show the features that these replace


def read_record(path: Path) -> Record | None:
    """`None` for a file that is cut short, or that holds something else."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[METADATA_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError):
        return None


def draw_components(path: Path) -> None:
    """Beside the features in `path`, at the size of their picture, so that one can be laid over the other."""
    with safetensors.safe_open(path, "pt") as file:
        record, patches = json.loads(file.metadata()[METADATA_KEY]), file.get_tensor("patches").float()
    every = patches.flatten(0, 1)
    colours = principal_colours(every[:: len(every) // FITTED_PATCHES + 1])(patches)
    cells = Image.fromarray(colours.mul(255).round().byte().numpy())
    (height, width), (down, across) = record["picture_size"], record["maps"]["patches"]["cell_size"]
    covered = (0, 0, min(width / across, cells.width), min(height / down, cells.height))
    with atomic_write(components_path(path)) as file:
        cells.resize((width, height), Image.Resampling.NEAREST, covered).save(file, "PNG")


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


OWN_BAR_PATCHES = 10_000  # a picture of so many takes seconds on a CPU
LONGEST_WAIT = timedelta(days=30)  # for the process with the largest share; torch's default is minutes


@dataclass(frozen=True)
class Request:
    model: str
    pictures: list[Path]
    output: Path
    options: Options
    components: bool = False
    overwrite: bool = False


def extract_all(request: Request, hardware: Hardware, reporter: Reporter) -> Counter[str]:
    """How many pictures were `written`, `done` before, or `failed`, in all processes together."""
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT) if hardware.world_size > 1 else None
    jobs = hardware.on_primary(lambda: find_jobs(request.pictures, request.output, reporter.say))
    extractor = Extractor(request.model, request.options, hardware, reporter.say)
    folder = OutputFolder(request.output, extractor.settings, request.overwrite)
    with ExitStack() as held:
        hardware.on_primary(lambda: held.enter_context(folder.claimed(jobs)))
        reporter.say(
            f"{counted(len(jobs), 'picture')} through {request.model}, with "
            f"{extractor.settings['attention']} attention ({hardware.describe(training=False)})."
        )
        errors = reporter if hardware.is_primary else Reporter()  # only the first process shows progress
        worker = _Worker(extractor, folder, request.components, reporter, errors)
        worker.run(jobs[hardware.rank :: hardware.world_size])
        if not isinstance(group, dist.ProcessGroup):
            return worker.counts
        # A process that left early with a failure would make torchrun stop the others.
        counts: list[Any] = [None] * hardware.world_size
        dist.all_gather_object(counts, worker.counts, group)
        return sum(counts, Counter())


class _Worker:
    def __init__(
        self, extractor: Extractor, folder: OutputFolder, draws: bool, reporter: Reporter, errors: Reporter
    ) -> None:
        self._extractor, self._folder, self._draws = extractor, folder, draws
        self._reporter, self._errors = reporter, errors
        self.counts: Counter[str] = Counter()

    def run(self, jobs: Sequence[Job]) -> None:
        waiting = []
        for job in self._reporter.track(jobs, "Checking", len(jobs)):  # so that refusals come at the start
            with self._skipping_failure(job):
                patches = self._check(job)
                if patches:
                    waiting.append((job, patches))
        pictures, is_saved = [job.picture for job, _ in waiting], not self._extractor.options.pixel_range
        survey(pictures, self._extractor.pixel_range, self._errors.say, is_saved=is_saved)
        for place, (job, patches) in enumerate(self._reporter.track(waiting, "Pictures", len(waiting)), 1):
            with self._skipping_failure(job):
                # Where file names ignore letter case, an earlier picture may have taken this one's place.
                if not self._folder.is_done(job):
                    self._write(job, f"{job.name} ({place:,} of {len(waiting):,})", patches)
                self._finish(job, "written")

    def _check(self, job: Job) -> int:
        """The patches that are still to be run."""
        if not self._folder.is_done(job):
            return self._extractor.check_file(job.picture)
        self._finish(job, "done")
        return 0

    def _write(self, job: Job, title: str, patches: int) -> None:
        source = {"picture": job.name, "picture_sha256": sha256_of(job.picture)}  # a later change then shows
        picture, steps = self._extractor.read(job.picture), itertools.count(1)
        reporter = self._reporter if patches >= OWN_BAR_PATCHES else Reporter(quiet=True)
        with reporter.bar(f"{title}, layers", self._extractor.steps(picture)) as show:
            tensors, record = self._extractor.extract(str(job.picture), picture, lambda: show(next(steps)))
        write_features(job.target, tensors, source | record)

    def _finish(self, job: Job, outcome: str) -> None:
        if self._draws and not components_path(job.target).exists():
            draw_components(job.target)
        self.counts[outcome] += 1

    @contextmanager
    def _skipping_failure(self, job: Job) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._fail(str(error))
        except OSError as error:  # any other, such as a full disk, would meet every picture
            if error.errno != errno.ENAMETOOLONG:
                raise
            self._fail(f"the name of {job.picture} leaves no room for its ending. Shorten it.")

    def _fail(self, message: str) -> None:
        self._errors.say(f"error: {message}")
        self.counts["failed"] += 1
