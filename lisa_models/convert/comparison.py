"""A student beside its teacher: likeness and time at each size, from the same passes."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lisa_models.convert import speed
from lisa_models.convert.feature_picture import FeatureSheet
from lisa_models.convert.likeness import measure
from lisa_models.convert.loader import Loader, Picture
from lisa_models.convert.plan import MAX_ADDED_SIZE, dense_sizes
from lisa_models.convert.report import Report, Row
from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, Features, is_pyramid
from lisa_models.pictures.opening import open_image
from lisa_models.pictures.sizes import Size, by_area, compact, patch_count, scaled, sides, size_text
from lisa_models.runtime.progress import Reporter

PATCHES_PER_SIZE = 12800  # so that a report takes a minute or two on a CPU
MIN_IMAGES_PER_SIZE = 3
WARM_UP_PATCHES_PER_SIDE = 40  # past the grids on which landmark attention is exact


def report_sizes(fitted: Sequence[Size], for_pyramid: bool = False) -> list[Size]:
    """The fitted sizes; and a pyramid's dense sizes, or for a ViT one that the fit never saw."""
    if for_pyramid:
        return by_area([*fitted, *dense_sizes(by_area(fitted)[0])])
    larger = scaled(by_area(fitted)[-1], 2)
    return by_area([*fitted, *([larger] if max(sides(larger)) <= MAX_ADDED_SIZE else [])])


def images_at(size: Size, patch: int) -> int:
    return max(MIN_IMAGES_PER_SIZE, PATCHES_PER_SIZE // patch_count(size, patch))


@dataclass
class Comparison:
    name: str  # the teacher's
    attention: str  # the student's
    device: str
    teacher: Encoder
    student: Encoder
    loader: Loader
    reporter: Reporter

    def report(
        self,
        pictures: Sequence[Picture],
        sizes: Sequence[Size],
        max_images: int | None = None,
        sheet: FeatureSheet | None = None,
        time_other_sizes: bool = True,
    ) -> Report:
        patch, rows, warm = self.teacher.patch_size, [], set()
        for size in sizes:
            # A GPU compiles for each shape. A CPU needs no pass at a large size, where one takes minutes.
            on_cpu = self.loader.device.type == "cpu"
            modest = compact([min(side, WARM_UP_PATCHES_PER_SIDE * patch) for side in sides(size)])
            warm_up = modest if on_cpu else size
            if warm_up not in warm:
                warm.add(warm_up)
                self._warm_up(warm_up)
            rows.append(self._row(pictures[: max_images or images_at(size, patch)], size, sheet))
        faster_from: Size | None
        if time_other_sizes and self.attention != "softmax" and not is_pyramid(self.student.model):
            faster_from = speed.faster_from(self.teacher, self.student, self.loader.channels, self.reporter)
            largest: Size = speed.PATCHES_PER_SIDE[-1] * patch
        else:
            faster_from, largest = _faster_from(rows), rows[-1].size
        short_side = statistics.median_low(map(_short_side, pictures))
        return Report(self.name, self.attention, self.device, rows, faster_from, largest, short_side)

    def _warm_up(self, size: Size) -> None:
        image = torch.randn(1, self.loader.channels, *sides(size), device=self.loader.device)
        try:
            for encoder in self.reporter.track((self.teacher, self.student), "Warming up", 2):
                encoder(image)
        except (AssertionError, TypeError, ValueError) as error:  # how timm and transformers refuse a size
            raise InputError(
                f"{self.name} cannot run on a picture of {size_text(size, grouped=True)} pixels: {error}"
            ) from None

    def _row(self, pictures: Sequence[Picture], size: Size, sheet: FeatureSheet | None) -> Row:
        seconds: list[tuple[float, float]] = []

        def outputs() -> Iterator[tuple[Features, Features]]:
            images = self.loader.plain_batches(pictures, size, 1)
            for image in self.reporter.track(images, f"Comparing at {size_text(size)} px", len(pictures)):
                wanted, teacher_seconds = speed.timed(self.teacher, image)
                got, student_seconds = speed.timed(self.student, image)
                seconds.append((teacher_seconds, student_seconds))
                if sheet and sheet.wants(size):
                    sheet.add(size, self.loader.to_photo(image[0]), wanted.patches[0], got.patches[0])
                yield wanted, got

        likeness, exact = measure(outputs())
        if not math.isfinite(likeness.class_token + likeness.patches):
            raise InputError(
                f"the features at {size_text(size, grouped=True)} pixels are not finite. "
                "Try --precision fp32, or check the teacher."
            )
        teacher_seconds, student_seconds = map(statistics.median, zip(*seconds, strict=True))
        return Row(size, likeness, teacher_seconds, student_seconds, exact)


def _faster_from(rows: Sequence[Row]) -> Size | None:
    """The size from which the student wins every row. Where it is exact, a win is only noise."""
    size = None
    for row in reversed(rows):
        if row.exact or row.student_seconds >= row.teacher_seconds:
            break
        size = row.size
    return size


def _short_side(picture: Picture) -> int:
    if picture.box:
        left, top, right, bottom = picture.box
        return min(right - left, bottom - top)
    with open_image(picture.path) as stored:
        return min(stored.size)
