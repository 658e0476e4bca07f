"""A student beside its teacher: likeness and time at each size, from the same passes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low

import torch.nn.functional as F
from torch import Tensor

from lisa_models.compare.likeness import Likeness
from lisa_models.compare.report import Measured, Panels, Report, Row, RowSize, size_label, worst_of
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
)
from lisa_models.runtime.hardware import Hardware, timed

PATCHES_PER_SIZE = 12800  # so that a report takes a minute or two on a CPU
MIN_IMAGES_PER_SIZE = 3
MAX_OWN_PATCHES = 2**14  # on which a small teacher takes about a minute of one core
WARM_UP_PATCHES_PER_SIDE = 40  # past the grids on which landmark attention is exact
TIMED_PATCHES_PER_SIDE = (8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MAX_ROUNDS = 7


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
        rows, largest = [], max((picture.size() for picture in pictures), key=area)
        for size in sizes:
            count = self.max_images or images_at(largest if size == "own" else size, self.teacher.patch_size)
            row, panels = self._row(pictures[:count], size)
            rows.append(row)
            self.panels.append(panels)
        device, short_side = hardware.describe(training=False), median_low(min(p.size()) for p in pictures)
        speed = self._faster_from(rows, pictures[0])
        return Report(recorded_name(self.name), self.attention, device, rows, *speed, short_side)

    def _faster_from(self, rows: list[Row], picture: Picture) -> tuple[Size | None, Size | None]:
        """The size from which the student wins, and the largest that was tried."""
        wins = {row.size: row.is_faster() for row in rows if self.timing and row.size != "own"}
        # Landmark attention wins only on large pictures, where further passes would take minutes.
        if wins and self.attention not in ("softmax", "landmark") and not is_pyramid(self.student.model):
            wins, patch = {}, self.teacher.patch_size
            for size in (side * patch for side in TIMED_PATCHES_PER_SIDE):
                rounds = [picture] * min(images_at(size, patch), MAX_ROUNDS)
                wins[size] = self._row(rounds, size, "Timing")[0].is_faster()
                if list(wins.values())[-2:] == [True, True]:
                    break
        winning = list(itertools.takewhile(wins.get, reversed(wins)))
        return min(winning, key=area, default=None), max(wins, key=area, default=None)

    def _row(self, pictures: Sequence[Picture], size: RowSize, verb: str = "Comparing") -> tuple[Row, Panels]:
        loader, limit = self.loader, self.max_patches * self.teacher.patch_size**2
        if size == "own":
            images: Iterator[Tensor] = (loader.at_own_size(p, self.teacher.stride, limit) for p in pictures)
        else:
            images = loader.plain_batches(pictures, size, 1)
        images = loader.reporter.track(images, f"{verb} at size {size_label(size)}", len(pictures))
        found: list[Measured] = []
        for image, picture in zip(images, pictures, strict=True):
            measured, wanted, got = self._measure(picture, image)
            found.append(measured)
            if worst_of(found) is measured:
                worst = measured, image[0], wanted.patches[0].cpu(), got.patches[0].cpu()
        return Row.of(size, found), self._panels(*worst)

    def _measure(self, picture: Picture, image: Tensor) -> tuple[Measured, Features, Features]:
        if self.timing:
            self._warm_up(image)
        wanted, teacher_seconds = self._timed(self.teacher, image)
        with record_landmarks() as record:
            got, student_seconds = self._timed(self.student, image)
        likeness, size = Likeness.of(wanted, got), compact(image.shape[2:])
        if not math.isfinite(likeness.class_token + likeness.patches):
            raise InputError(
                f"the features of {picture.path} at {size_label(size)} pixels are not finite. "
                "Try --precision fp32, or check the teacher."
            )
        measured = Measured(picture.path.relative_to(self.root).as_posix(), size, likeness)
        if "landmark" in self.attention:
            measured.error, measured.work = record.error, record.work
        if self.timing:
            measured.teacher_seconds, measured.student_seconds = teacher_seconds, student_seconds
        return measured, wanted, got

    def _timed(self, encoder: Encoder, image: Tensor) -> tuple[Features, float]:
        try:
            return timed(lambda: encoder(image), image.device)
        except (AssertionError, TypeError, ValueError) as error:  # how timm and transformers refuse a size
            size = size_label(compact(image.shape[2:]))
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
