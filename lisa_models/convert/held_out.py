"""The score by which a conversion chooses its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lisa_models.convert.likeness import Likeness, measure
from lisa_models.convert.loader import Picture
from lisa_models.convert.views import RandomViews
from lisa_models.loading.encoder import Encoder, Features
from lisa_models.models.backbone import Backbone
from lisa_models.pictures.sizes import Size, area, by_area, size_text
from lisa_models.runtime.progress import Reporter


@dataclass(frozen=True)
class Check:
    likeness: dict[Size, Likeness]
    exact_sizes: list[Size]
    score: float  # the mean of both cosines, with each size weighted by its share of the steps

    def text(self) -> str:
        rows = self.likeness.items()
        return "; ".join(
            f"{row.class_token:.3f}, {row.patches:.3f} at {size_text(size)} px" for size, row in rows
        )


class HeldOut:
    """A few batches' pixels at each fitted size, with the teacher's answers, which are worked out once."""

    def __init__(
        self,
        teacher: Encoder,
        pictures: Sequence[Picture],
        views: RandomViews,
        batches: int,
        reporter: Reporter,
    ) -> None:
        self.teacher, self.views, self.reporter = teacher, views, reporter
        self.steps = Counter({size: views.sizes.count(size) for size in by_area(views.sizes)})
        self.pictures = {
            size: pictures[: max(1, round(batches * views.pixels / area(size)))] for size in self.steps
        }
        self._answers: dict[Size, list[tuple[Tensor, Features]]] = {}

    def batches_at(self, size: Size) -> int:
        return -(-len(self.pictures[size]) // self.views.batch_size(size))

    def check(self, model: Backbone) -> Check:
        student, likeness, exact_sizes = self.teacher.around(model), {}, []
        for size in self.steps:
            batches = self.reporter.track(
                self._answered(size), f"Checking at {size_text(size)} px", self.batches_at(size)
            )
            likeness[size], is_exact = measure((wanted, student(images)) for images, wanted in batches)
            exact_sizes += [size] * is_exact
        total = sum(self.steps[size] * (row.class_token + row.patches) for size, row in likeness.items())
        return Check(likeness, exact_sizes, total / (2 * self.steps.total()))

    def _answered(self, size: Size) -> list[tuple[Tensor, Features]]:
        if size not in self._answers:
            batches = self.views.loader.plain_batches(self.pictures[size], size, self.views.batch_size(size))
            batches = self.reporter.track(
                batches, f"Asking the teacher at {size_text(size)} px", self.batches_at(size)
            )
            self._answers[size] = [(images, self.teacher(images)) for images in batches]
        return self._answers[size]
