"""What a comparison found, as text and as a picture."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from lisa_models.compare.likeness import ClassMeanScores, Likeness
from lisa_models.pictures.picture import principal_colours
from lisa_models.pictures.sizes import Size, sides, size_text
from lisa_models.runtime.printing import printable

RowSize = Size | Literal["own"]  # one size for all pictures, or each picture's own
PANEL_INCHES = 3


@dataclass
class Measured:
    """One picture at one size."""

    name: str
    size: Size
    likeness: Likeness
    error: float | None = None  # as landmark attention measured it
    work: float | None = None  # its arithmetic, as a share of exact softmax's
    teacher_seconds: float | None = None
    student_seconds: float | None = None


def worst_of(pictures: list[Measured]) -> Measured:
    return min(pictures, key=lambda one: min(one.likeness.class_token, one.likeness.patches))


@dataclass(frozen=True)
class Row:
    """All pictures at one size: the means of their scores, and the medians of their times."""

    size: RowSize
    likeness: Likeness
    error: float | None
    work: float | None
    teacher_seconds: float | None
    student_seconds: float | None
    worst: Measured
    pictures: list[Measured]

    @classmethod
    def of(cls, size: RowSize, pictures: list[Measured]) -> "Row":
        averages: Any = {"error": fmean, "work": fmean, "teacher_seconds": median, "student_seconds": median}
        columns = {name: [getattr(one, name) for one in pictures] for name in averages}
        numbers = {name: None if None in each else averages[name](each) for name, each in columns.items()}
        likeness = Likeness.mean([one.likeness for one in pictures])
        return cls(size, likeness, **numbers, worst=worst_of(pictures), pictures=pictures)

    def is_faster(self) -> bool:
        """Where the student is exact, a win is only noise."""
        return not self.likeness.exact and (self.student_seconds or 0) < (self.teacher_seconds or 0)


@dataclass(frozen=True)
class Report:
    teacher: str
    attention: str
    device: str
    rows: list[Row]
    faster_from: Size | None
    largest_timed: Size | None
    short_side: int  # the pictures' median
    class_means: ClassMeanScores | None = None

    def text(self, images: str) -> str:
        lines = [f"{self.teacher} against its {self.attention} student, on {images}", "", *self._table(), ""]
        if self.largest_timed:
            verdict = "faster from {} pixels up" if self.faster_from else "not faster up to {} pixels"
            size = size_label(self.faster_from or self.largest_timed)
            lines.append(f"The student is {verdict.format(size)} (one image at a time; {self.device}).")
        if exact := [row.size for row in self.rows if row.likeness.exact and row.size != "own"]:
            lines.append(f"At {listed(exact)} pixels the student is exact: it gives the teacher's features.")
        if any(row.size != "own" and self.short_side < min(sides(row.size)) for row in self.rows):
            lines.append(
                f"These pictures have about {self.short_side:,} pixels a side, and are enlarged past that."
            )
        if means := self.class_means:
            lines.append(
                f"Top-1 by nearest class mean, on {means.images:,} images at {size_label(means.size)} "
                f"pixels: teacher {means.teacher:.1f}%, student {means.student:.1f}% "
                f"(class token's cosine {means.class_token:.3f})."
            )
        return "\n".join(lines).rstrip()

    def _table(self) -> list[str]:
        """Under each mean stands its worst picture."""
        table: list[tuple[dict[str, str], str]] = []
        for row in self.rows:
            cells = {"pixels": size_label(row.size), "images": f"{row.likeness.images:,}"} | _scores(row)
            if row.teacher_seconds and row.student_seconds:
                cells["teacher, ms"] = f"{1000 * row.teacher_seconds:,.1f}"
                cells["student, ms"] = f"{1000 * row.student_seconds:,.1f}"
                cells["speed-up"] = f"{row.teacher_seconds / row.student_seconds:.2f}"
            if row.likeness.same_class is not None:
                cells["same class"] = f"{row.likeness.same_class:.1%}"
            table.append((cells, ""))
            if not row.likeness.exact:
                own = f" ({size_label(row.worst.size)})" if row.size == "own" else ""
                table.append(({"images": "worst"} | _scores(row.worst), printable(row.worst.name) + own))
        table.insert(0, ({name: name for name in table[0][0]}, ""))
        widths = {name: max(len(cells.get(name, "")) for cells, _ in table) for name in table[0][0]}
        lines = ["   ".join(cells.get(name, "").rjust(widths[name]) for name in widths) for cells, _ in table]
        return [f"{line.rstrip()}   {note}".rstrip() for line, (_, note) in zip(lines, table, strict=True)]


def _scores(found: Row | Measured) -> dict[str, str]:
    like = found.likeness
    cosines = {"class token": like.class_token, "patches": like.patches}
    if like.stages:
        cosines = {"pooled": like.class_token} | {f"stage {n}": x for n, x in enumerate(like.stages, 1)}
    cells = {name: f"{cosine:.3f}" for name, cosine in cosines.items()}
    if found.error is not None:
        cells |= {"error": f"{found.error:.3f}", "work": f"{found.work:.0%}"}
    return cells


def size_label(size: RowSize) -> str:
    return size if size == "own" else size_text(size, grouped=True)


def listed(sizes: Sequence[RowSize]) -> str:
    *first, last = map(size_label, sizes)
    return f"{', '.join(first)} and {last}" if first else last


class Panels(NamedTuple):
    """One picture's row of the drawing. Both models' features are `(rows, columns, C)`."""

    measured: Measured
    photo: Tensor
    teacher: Tensor
    student: Tensor


def drawn(rows: Sequence[Panels]) -> bytes:
    """A PNG of both models' patch features, and of where they differ."""
    heights = [PANEL_INCHES * min(row.photo.shape[0] / row.photo.shape[1], 1.5) + 0.7 for row in rows]
    figure = Figure(figsize=(4 * PANEL_INCHES + 1, sum(heights) + 0.3), layout="constrained")
    figure.suptitle(
        "The worst picture at each size. Colours are the teacher's first three principal components"
    )
    grid: Any = figure.subplots(
        len(rows), 4, squeeze=False, height_ratios=heights, subplot_kw={"xticks": [], "yticks": []}
    )
    for (photo, teacher, student, where), row in zip(grid, rows, strict=True):
        found = row.measured
        titles = {
            photo: f"{printable(found.name)[-24:]}, {size_label(found.size)} px",
            teacher: "teacher",
            student: f"student: cosines {found.likeness.class_token:.3f}, {found.likeness.patches:.3f}",
            where: "1 − cosine of each patch",
        }
        for axes, title in titles.items():
            axes.set_title(title, fontsize=10, parse_math=False)
        photo.imshow(row.photo.numpy())
        colours = principal_colours(row.teacher.flatten(0, 1))  # for both, so that a difference is a real one
        teacher.imshow(colours(row.teacher).numpy(), interpolation="nearest")
        student.imshow(colours(row.student).numpy(), interpolation="nearest")
        distance = 1 - F.cosine_similarity(row.teacher, row.student, dim=-1)
        # A few patches would take the whole scale, and rounding must not look like an error.
        top = max(distance.quantile(0.995).item(), 0.01)
        heat = where.imshow(distance.numpy(), "magma", vmin=0, vmax=top, interpolation="nearest")
        figure.colorbar(heat, where.inset_axes((1.03, 0, 0.04, 1)), extend="max")
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()
