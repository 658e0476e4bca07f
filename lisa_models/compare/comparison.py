"""A student beside its teacher: likeness and time at each size, from the same passes."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median, median_low

import torch.nn.functional as F
from torch import Tensor

from lisa_models.compare.likeness import Likeness
from lisa_models.compare.report import Measured, Panels, Report, Row, RowSize
from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, Features, is_pyramid
from lisa_models.loading.names import recorded_name
from lisa_models.ops import record_landmarks
from lisa_models.pictures.batches import Loader, Picture
from lisa_models.pictures.picture import principal_colours
from lisa_models.pictures.sizes import (
    MAX_ADDED_SIZE,
    Size,
    area,
    by_area,
    compact,
    dense_sizes,
    patch_count,
    scaled,
    sides,
    size_text,
)
from lisa_models.runtime.hardware import Hardware, timed

PATCHES_PER_SIZE = 12800  # so that a report takes a minute or two on a CPU
MIN_IMAGES_PER_SIZE = 3
MAX_OWN_PATCHES = 2**14  # on which a small teacher takes about a minute of one core
WARM_UP_PATCHES_PER_SIDE = 40  # past the grids on which landmark attention is exact
TIMED_PATCHES_PER_SIDE = (8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MIN_ROUNDS, MAX_ROUNDS, ENOUGH_SECONDS = 2, 10, 1.5


def report_sizes(fitted: Sequence[Size], for_pyramid: bool) -> list[Size]:
    """The fitted sizes; and a pyramid's dense sizes, or for a ViT one that the fit never saw."""
    if for_pyramid:
        return by_area([*fitted, *dense_sizes(by_area(fitted)[0])])
    larger = scaled(by_area(fitted)[-1], 2)
    return by_area([*fitted, *([larger] if max(sides(larger)) <= MAX_ADDED_SIZE else [])])


def images_at(size: Size, patch: int) -> int:
    return max(MIN_IMAGES_PER_SIZE, PATCHES_PER_SIZE // max(patch_count(size, patch), 1))


@dataclass
class Comparison:
    name: str  # the teacher's
    attention: str  # the student's
    teacher: Encoder
    student: Encoder
    loader: Loader
    root: Path  # below which pictures are named
    max_images: int | None = None  # at each size
    max_patches: int = MAX_OWN_PATCHES  # of a picture at its own size
    timing: bool = True
    panels: list[Panels] = field(default_factory=list)  # of each row's worst picture
    _warm: set[Size] = field(default_factory=set)

    def report(self, pictures: Sequence[Picture], sizes: Sequence[RowSize], hardware: Hardware) -> Report:
        rows = [self._row(pictures, size) for size in sizes]
        timed_rows = [(row.size, row) for row in rows if self.timing and row.size != "own"]
        faster_from: Size | None = None
        largest = timed_rows[-1][0] if timed_rows else None
        # Landmark attention wins only on large pictures, where further passes would take minutes.
        if (
            timed_rows
            and self.attention not in ("softmax", "landmark")
            and not is_pyramid(self.student.model)
        ):
            ladder = [side * self.teacher.patch_size for side in TIMED_PATCHES_PER_SIDE]
            faster_from, largest = self._faster_from(pictures[0], ladder), ladder[-1]
        else:
            for size, row in reversed(timed_rows):
                if row.likeness.exact or (row.student_seconds or 0) >= (row.teacher_seconds or 0):
                    break  # where the student is exact, a win is only noise
                faster_from = size
        device, short_side = hardware.describe(training=False), median_low(min(p.size()) for p in pictures)
        return Report(
            recorded_name(self.name), self.attention, device, rows, faster_from, largest, short_side
        )

    def _row(self, pictures: Sequence[Picture], size: RowSize) -> Row:
        loader, patch = self.loader, self.teacher.patch_size
        images: Iterator[Tensor]
        if size == "own":
            pictures = pictures[
                : self.max_images or images_at(max((p.size() for p in pictures), key=area), patch)
            ]
            images = (
                loader.at_own_size(p, self.teacher.stride, self.max_patches * patch**2) for p in pictures
            )
        else:
            pictures = pictures[: self.max_images or images_at(size, patch)]
            images = loader.plain_batches(pictures, size, 1)
        label = f"Comparing at {'their own size' if size == 'own' else f'{size_text(size)} px'}"
        found: list[Measured] = []
        seconds = []
        for image, picture in zip(loader.reporter.track(images, label, len(pictures)), pictures, strict=True):
            if self.timing:
                self._warm_up(image)
            wanted, teacher_seconds = self._timed(self.teacher, image)
            with record_landmarks() as record:
                got, student_seconds = self._timed(self.student, image)
            seconds.append((teacher_seconds, student_seconds))
            name, shape = picture.path.relative_to(self.root).as_posix(), compact(image.shape[2:])
            error, work = (record.error, record.work) if "landmark" in self.attention else (None, None)
            found.append(Measured(name, shape, Likeness.of(wanted, got), error, work))
            if not math.isfinite(found[-1].likeness.class_token + found[-1].likeness.patches):
                raise InputError(
                    f"the features of {picture.path} at {size_text(shape)} pixels are not finite. "
                    "Try --precision fp32, or check the teacher."
                )
            if min(found, key=_lower_cosine) is found[-1]:
                worst = found[-1], image[0], wanted.patches[0].cpu(), got.patches[0].cpu()
        self.panels.append(self._panels(*worst))
        teacher_median, student_median = (
            median(each) if self.timing else None for each in zip(*seconds, strict=True)
        )
        return Row(
            size,
            Likeness.mean([each.likeness for each in found]),
            error=_mean([each.error for each in found]),
            work=_mean([each.work for each in found]),
            teacher_seconds=teacher_median,
            student_seconds=student_median,
            worst=worst[0],
            pictures=found,
        )

    def _timed(self, encoder: Encoder, image: Tensor) -> tuple[Features, float]:
        try:
            return timed(lambda: encoder(image), image.device)
        except (AssertionError, TypeError, ValueError) as error:  # how timm and transformers refuse a size
            size = size_text(image.shape[2:], grouped=True)
            raise InputError(f"{self.name} cannot run on a picture of {size} pixels: {error}") from None

    def _warm_up(self, image: Tensor) -> None:
        """A GPU compiles for each shape. A CPU needs one modest pass, where a large one takes minutes."""
        if image.is_cpu:
            side = WARM_UP_PATCHES_PER_SIDE * self.teacher.patch_size
            image = image[..., :side, :side]
        if (size := compact(image.shape[2:])) not in self._warm:
            self._warm.add(size)
            for encoder in (self.teacher, self.student):
                self._timed(encoder, image)

    def _panels(self, found: Measured, image: Tensor, wanted: Tensor, got: Tensor) -> Panels:
        colours, rows = principal_colours(wanted), image.shape[1] // self.teacher.stride
        maps = colours(wanted), colours(got), 1 - F.cosine_similarity(wanted, got)
        return Panels(found, self.loader.to_photo(image), *(each.unflatten(0, (rows, -1)) for each in maps))

    def _faster_from(self, picture: Picture, ladder: list[int]) -> int | None:
        """The first size on the ladder at which the student wins, and wins at the next too."""
        candidate = None
        for size in self.loader.reporter.track(ladder, "Timing other sizes", len(ladder)):
            if not self._student_wins(next(self.loader.plain_batches([picture], size, 1))):
                candidate = None
            elif candidate:
                break
            else:
                candidate = size
        return candidate

    def _student_wins(self, image: Tensor) -> bool:
        """By each model's best time. They take turns, so that noise meets both."""
        teacher_best, student_best, began = math.inf, math.inf, time.perf_counter()
        for finished in range(MAX_ROUNDS):
            if finished >= MIN_ROUNDS and time.perf_counter() - began > ENOUGH_SECONDS:
                break
            wanted, teacher_seconds = self._timed(self.teacher, image)
            got, student_seconds = self._timed(self.student, image)
            if Likeness.of(wanted, got).exact:
                return False
            teacher_best, student_best = (
                min(teacher_best, teacher_seconds),
                min(student_best, student_seconds),
            )
        return student_best < teacher_best


def _lower_cosine(found: Measured) -> float:
    return min(found.likeness.class_token, found.likeness.patches)


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
