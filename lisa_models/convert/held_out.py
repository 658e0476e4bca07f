"""The score by which a conversion chooses its weights."""

from collections import Counter
from pathlib import Path
from typing import Any

from lisa_models.convert.likeness import Likeness, final_tokens, measure
from lisa_models.convert.pictures import RandomViews, plain_batches
from lisa_models.training.hardware import Hardware

BATCHES_PER_SIZE = 4


class HeldOut:
    """A few batches at each fitted size, with the teacher's answers, which are worked out once."""

    def __init__(self, teacher: Any, paths: list[Path], views: RandomViews, hardware: Hardware) -> None:
        self.teacher, self.hardware, self.steps = teacher, hardware, Counter(views.sizes)
        self.batches = {}
        for size in sorted(self.steps):
            count = views.batch_size(size)
            batches = plain_batches(
                paths[: BATCHES_PER_SIZE * count], views.preprocessing, size, count, hardware
            )
            self.batches[size] = [(images, final_tokens(teacher, images, hardware)) for images in batches]

    def likeness(self, student: Any) -> dict[int, Likeness]:
        return {
            size: measure(
                self.teacher, student, ((t, final_tokens(student, x, self.hardware)) for x, t in batches)
            )
            for size, batches in self.batches.items()
        }

    def score(self, likeness: dict[int, Likeness]) -> float:
        """The mean of both cosines, with each size weighted by its share of the steps."""
        total = sum(self.steps[size] * (row.class_token + row.patches) for size, row in likeness.items())
        return total / (2 * self.steps.total())
