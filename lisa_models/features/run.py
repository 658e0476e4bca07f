"""`lisa features`: every picture in turn, in as many processes as torchrun started."""

import errno
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lisa_models.errors import InputError
from lisa_models.features.extractor import Extractor
from lisa_models.features.feature_file import components_path, draw_components, write_features
from lisa_models.features.options import Options
from lisa_models.features.output_folder import Job, OutputFolder, find_jobs, sha256_of
from lisa_models.pictures.finding import counted
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter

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
        survey([job.picture for job, _ in waiting], self._extractor.pixel_range, self._errors.say)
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
