"""What a comparison found, and its text."""

from dataclasses import dataclass

from lisa_models.convert.class_means import ClassMeanScores
from lisa_models.convert.likeness import Likeness
from lisa_models.pictures.sizes import Size, sides, size_text


@dataclass(frozen=True)
class Row:
    size: Size
    likeness: Likeness
    teacher_seconds: float  # the median over the same images
    student_seconds: float
    exact: bool  # whether the student gave the teacher's own features


@dataclass(frozen=True)
class Report:
    teacher: str
    attention: str
    device: str
    rows: list[Row]
    faster_from: Size | None
    largest_timed: Size
    short_side: int  # the pictures' median
    class_means: ClassMeanScores | None = None

    def text(self, images: str) -> str:
        has_classes = self.rows[0].likeness.same_class is not None
        width = max(len("pixels"), *(len(size_text(row.size, grouped=True)) for row in self.rows))
        names = [f"stage {index + 1}" for index in range(len(self.rows[0].likeness.stages or ()))]
        cosines = "   ".join(["pooled", *names] if names else ["class token", "patches"])
        lines = [
            f"{self.teacher} against its {self.attention} student, on {images}",
            "",
            f"{'':{width}}           {'cosine to the teacher':^{len(cosines)}}   milliseconds per image",
            f"{'pixels':>{width}}  images   {cosines}      teacher     student   speed-up"
            + "   same class" * has_classes,
        ]
        for row in self.rows:
            like = row.likeness
            patches = "".join(f"   {cosine:7.3f}" for cosine in like.stages or [like.patches])
            lines.append(
                f"{size_text(row.size, grouped=True):>{width}}  {like.images:6,}   "
                f"{like.class_token:{len(cosines) - len(patches)}.3f}{patches}   "
                f"{1000 * row.teacher_seconds:10,.1f}  {1000 * row.student_seconds:10,.1f}   "
                f"{row.teacher_seconds / row.student_seconds:8.2f}"
                + (f"   {like.same_class:10.1%}" if has_classes else "")
            )
        verdict = (
            f"The student is faster from {size_text(self.faster_from, grouped=True)} pixels up"
            if self.faster_from
            else f"The student is not faster up to {size_text(self.largest_timed, grouped=True)} pixels"
        )
        lines += ["", f"{verdict} (one image at a time; {self.device})."]
        if exact := [row.size for row in self.rows if row.exact]:
            lines.append(f"At {listed(exact)} pixels the student is exact: it gives the teacher's features.")
        if self.short_side < min(sides(self.rows[-1].size)):
            lines.append(
                f"These pictures have about {self.short_side:,} pixels a side, and are enlarged past that."
            )
        if self.class_means:
            lines.append(self.class_means.text())
        return "\n".join(lines)


def listed(sizes: list[Size]) -> str:
    *first, last = (size_text(size, grouped=True) for size in sizes)
    return f"{', '.join(first)} and {last}" if first else last
