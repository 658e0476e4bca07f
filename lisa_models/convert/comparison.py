"""A student beside its teacher: likeness and speed at each size."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lisa_models.convert import speed
from lisa_models.convert.likeness import Likeness, final_tokens, measure
from lisa_models.convert.pictures import plain_batches
from lisa_models.convert.plan import MAX_ADDED_SIZE
from lisa_models.convert.teacher import Teacher
from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, read_model_config
from lisa_models.training.hardware import Hardware
from lisa_models.training.progress import Reporter

PATCHES_PER_SIZE = 12800  # so that a report takes a minute or two on a CPU
PATCHES_PER_BATCH = 1600
MIN_IMAGES_PER_SIZE = 3
_SHARED = ("in_chans", "patch_size", "embed_dim", "num_prefix_tokens")


@dataclass(frozen=True)
class Row:
    size: int
    likeness: Likeness
    teacher_seconds: float
    student_seconds: float


@dataclass(frozen=True)
class Comparison:
    teacher: str
    attention: str
    device: str
    rows: list[Row]
    faster_from: int | None
    largest_timed: int
    short_side: int  # the pictures' median

    def text(self, images: str) -> str:
        has_classes = self.rows[0].likeness.same_class is not None
        lines = [
            f"{self.teacher} against its {self.attention} student, on {images}",
            "",
            "                 cosine to the teacher   milliseconds per image",
            "pixels  images   class token   patches      teacher     student" + "   same class" * has_classes,
        ]
        for row in self.rows:
            like = row.likeness
            lines.append(
                f"{row.size:6,}  {like.images:6,}   {like.class_token:11.3f}   {like.patches:7.3f}   "
                f"{1000 * row.teacher_seconds:10,.1f}  {1000 * row.student_seconds:10,.1f}"
                + (f"   {like.same_class:10.1%}" if has_classes else "")
            )
        verdict = (
            f"The student is faster from {self.faster_from:,} pixels up"
            if self.faster_from
            else f"The student is not faster up to {self.largest_timed:,} pixels"
        )
        lines += ["", f"{verdict} (one image at a time; {self.device})."]
        if self.short_side < self.rows[-1].size:
            lines.append(
                f"These pictures have about {self.short_side:,} pixels a side, and are enlarged past that."
            )
        return "\n".join(lines)


def report_sizes(fitted: Sequence[int]) -> list[int]:
    """The fitted sizes, and one that the fit never saw."""
    larger = 2 * max(fitted)
    return sorted({*fitted, *([larger] if larger <= MAX_ADDED_SIZE else [])})


def open_student(folder: Path, teacher: Teacher, reporter: Reporter) -> tuple[Any, list[int]]:
    """The saved model, and the sizes that it was fitted at."""
    extra, student = read_model_config(folder).get("extra", {}), load_model_folder(folder)
    for name in _SHARED:
        if (own := getattr(student, name, None)) != (wanted := getattr(teacher.model, name)):
            raise InputError(
                f"{folder} is no student of {teacher.name}: its {name} is {own}, not {wanted}. "
                "Name the teacher that its config.json records."
            )
    recorded = extra.get("teacher")
    if recorded and recorded["sha256"] != teacher.fingerprint():
        reporter.say(
            f"{folder} was converted from {recorded['name']}, whose weights are not {teacher.name}'s."
        )
    return student, extra.get("conversion", {}).get("sizes", [student.img_size[0]])


def images_at(size: int, patch: int) -> int:
    return max(MIN_IMAGES_PER_SIZE, PATCHES_PER_SIZE // (size // patch) ** 2)


def compare_models(
    teacher: Teacher,
    student: Any,
    paths: Sequence[Path],
    sizes: Sequence[int],
    max_images: int | None,
    hardware: Hardware,
    reporter: Reporter,
) -> Comparison:
    original, patch, rows = teacher.model, teacher.model.patch_size, []
    for size in sizes:
        chosen = paths[: max_images or images_at(size, patch)]
        batch_size = max(1, PATCHES_PER_BATCH // (size // patch) ** 2)
        batches = plain_batches(chosen, teacher.preprocessing, size, batch_size, hardware)
        tracked = reporter.track(batches, f"Comparing at {size} px", math.ceil(len(chosen) / batch_size))
        outputs = ((final_tokens(original, x, hardware), final_tokens(student, x, hardware)) for x in tracked)
        likeness = measure(original, student, outputs)
        rows.append(Row(size, likeness, *speed.time_pair(original, student, size, hardware)))
    attention = student.resolved_options()["attention"]
    return Comparison(
        teacher.name,
        attention,
        hardware.describe(training=False),
        rows,
        None if attention == "softmax" else speed.faster_from(original, student, hardware),
        speed.PATCHES_PER_SIDE[-1] * patch,
        statistics.median_low(map(_short_side, paths)),
    )


def _short_side(path: Path) -> int:
    with Image.open(path) as image:
        return min(image.size)
