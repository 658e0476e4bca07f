"""`lisa features`: the folder that it fills, what it may skip or replace there, and every picture in turn."""

import errno
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch.distributed as dist
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.features.extractor import FORMAT_VERSION, Extractor, Record
from lisa_models.pictures.finding import COMPONENTS_ENDING, Say, counted, mirrored_pictures
from lisa_models.pictures.picture import principal_colours
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.output_folder import locked
from lisa_models.runtime.progress import Reporter
from lisa_models.runtime.settings import changed_settings

ENDING = ".safetensors"
METADATA_KEY = "lisa_features"  # one key holds it all, because safetensors writes several in a random order
FITTED_PATCHES = 2**17  # more would not change the colours
OWN_BAR_PATCHES = 10_000  # a picture of so many takes seconds on a CPU
LONGEST_WAIT = timedelta(days=30)  # for the process with the largest share; torch's default is minutes


class Job(NamedTuple):
    picture: Path
    name: str  # the picture's path below the folder that is mirrored
    target: Path

    @property
    def components(self) -> Path:
        return self.target.with_name(self.target.name.removesuffix(ENDING) + COMPONENTS_ENDING)


def find_jobs(given: Sequence[Path], output: Path, say: Say) -> list[Job]:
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


@dataclass
class OutputFolder:
    path: Path
    extractor: Extractor
    components: bool
    overwrite: bool
    reporter: Reporter
    counts: Counter[str] = field(default_factory=Counter)

    def fill(self, jobs: Sequence[Job], hardware: Hardware) -> Counter[str]:
        """How many pictures were `written`, `done` before, or `failed`, in all processes together."""
        group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT) if hardware.world_size > 1 else None
        settings = self.extractor.settings
        with ExitStack() as held:
            hardware.on_primary(lambda: held.enter_context(locked(self.path)))
            hardware.on_primary(lambda: self._refuse_mixing({job.target for job in jobs}))
            device = replace(hardware, scoring_precision=settings["precision"]).describe(training=False)
            self.reporter.say(
                f"{counted(len(jobs), 'picture')} through {settings['model']}, with "
                f"{settings['attention']} attention ({device})."
            )
            # Only the first process shows progress, but each names its own failures.
            say = self.reporter.say if hardware.is_primary else Reporter().say
            self._run(jobs[hardware.rank :: hardware.world_size], say)
            if not isinstance(group, dist.ProcessGroup):
                return self.counts
            # A process that left early with a failure would make torchrun stop the others.
            counts: list[Any] = [None] * hardware.world_size
            dist.all_gather_object(counts, self.counts, group)
            return sum(counts, Counter())

    def _run(self, jobs: Sequence[Job], say: Say) -> None:
        waiting = []
        for job in self.reporter.track(jobs, "Checking", len(jobs)):  # so that refusals come at the start
            with self._skipping_failure(job, say):
                if self._is_done(job):
                    self._finish(job, "done")
                else:
                    waiting.append((job, self.extractor.check_file(job.picture)))
        self.extractor.survey([job.picture for job, _ in waiting], say)
        for place, (job, patches) in enumerate(self.reporter.track(waiting, "Pictures", len(waiting)), 1):
            with self._skipping_failure(job, say):
                # Where file names ignore letter case, an earlier picture may have taken this one's place.
                if not self._is_done(job):
                    self._write(job, f"{job.name} ({place:,} of {len(waiting):,})", patches)
                self._finish(job, "written")

    def _write(self, job: Job, title: str, patches: int) -> None:
        source = {"picture": job.name, "picture_sha256": _sha256_of(job.picture)}  # a later change then shows
        picture, steps = self.extractor.read(job.picture), itertools.count(1)
        reporter = self.reporter if patches >= OWN_BAR_PATCHES else Reporter(quiet=True)
        with reporter.bar(f"{title}, layers", self.extractor.steps(picture)) as show:
            tensors, record = self.extractor.extract(str(job.picture), picture, lambda: show(next(steps)))
        job.target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(job.target) as file:
            file.write(safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(source | record)}))
            job.components.unlink(missing_ok=True)  # it would show the features that these replace

    def _finish(self, job: Job, outcome: str) -> None:
        if self.components and not job.components.exists():
            _draw_components(job)
        self.counts[outcome] += 1

    @contextmanager
    def _skipping_failure(self, job: Job, say: Say) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENAMETOOLONG:
                raise  # such as a full disk, which would meet every picture
            too_long = f"the name of {job.picture} leaves no room for its ending. Shorten it."
            say(f"error: {too_long if isinstance(error, OSError) else error}")
            self.counts["failed"] += 1

    def _is_done(self, job: Job) -> bool:
        """False if the job's file may be written. Raises if something else is in its place."""
        if not job.target.exists():
            return False
        if not job.target.is_file():
            raise InputError(f"{job.target} is not a file. Move it, or choose another --output.")
        if (record := _read_record(job.target)) is None:
            fault = "is damaged, or was not written by lisa features"
        elif difference := self._difference(record):
            fault = f"was made with {difference}"
        elif record["picture_sha256"] != _sha256_of(job.picture):
            fault = f"was made from another picture than {job.picture} now holds"
        else:
            return True
        if not self.overwrite:
            raise InputError(f"{job.target} {fault}. Give --overwrite to replace it, or another --output.")
        return False

    def _refuse_mixing(self, targets: set[Path]) -> None:
        """One folder never holds features of two kinds."""
        others = {
            path: difference
            for path in sorted(self.path.rglob(f"*{ENDING}"))
            if path.is_file() and (record := _read_record(path)) and (difference := self._difference(record))
        }
        if left := [path for path in others if path not in targets]:
            raise InputError(
                f"{left[0]} was made with {others[left[0]]}, and this run would not replace it. "
                f"Choose another --output, or move away the {counted(len(left), 'file')} of that kind."
            )
        if others and not self.overwrite:
            path, difference = next(iter(others.items()))
            raise InputError(
                f"{path} was made with {difference}. Choose another --output, "
                f"or give --overwrite to replace {counted(len(others), 'file')}."
            )

    def _difference(self, record: Record) -> str | None:
        """What a file was made with, if this run would make another kind."""
        if record["format_version"] > FORMAT_VERSION:
            return "a later release of lisa-models"
        then, now = record["settings"], self.extractor.settings
        if "window" in then["attention_options"]:
            return "an earlier landmark attention, whose features this release cannot repeat"
        if then["model_sha256"] != now["model_sha256"]:
            return f"another {'version of' if then['model'] == now['model'] else 'model,'} {then['model']}"
        return changed_settings(then, now | {"model": then["model"]})  # a model may be moved or renamed


def _read_record(path: Path) -> Record | None:
    """`None` for a file that is cut short, or that holds something else."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[METADATA_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError):
        return None


def _sha256_of(picture: Path) -> str:
    try:
        with picture.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {picture}: {error.strerror}") from None


def _draw_components(job: Job) -> None:
    """From the saved features, at the size of their picture, so that one can be laid over the other."""
    with safetensors.safe_open(job.target, "pt") as file:
        record, patches = json.loads(file.metadata()[METADATA_KEY]), file.get_tensor("patches").float()
    every = patches.flatten(0, 1)
    colours = principal_colours(every[:: len(every) // FITTED_PATCHES + 1])(patches)
    cells = Image.fromarray(colours.mul(255).round().byte().numpy())
    (height, width), (down, across) = record["picture_size"], record["maps"]["patches"]["cell_size"]
    covered = (0, 0, min(width / across, cells.width), min(height / down, cells.height))
    with atomic_write(job.components) as file:
        cells.resize((width, height), Image.Resampling.NEAREST, covered).save(file, "PNG")
