"""Which pictures a conversion holds out, and the score on them by which it chooses its weights."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lisa_models.compare.likeness import Likeness
from lisa_models.convert.views import RandomViews
from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, Features
from lisa_models.models.backbone import Backbone
from lisa_models.pictures.batches import Loader, Picture, find_pictures, shuffled
from lisa_models.pictures.finding import FIRST_EXTENSIONS, content_id, draw, find_images
from lisa_models.pictures.sizes import Size, area, by_area, sides, size_text
from lisa_models.runtime.progress import Reporter

MIN_IMAGES = 16
MIN_HELD_OUT, MAX_HELD_OUT = 4, 256


class PictureFolder:
    """The pictures of a conversion. Each is known by its content, so that no copy is on both sides.

    `began_with` is a stopped conversion's fingerprint. One that knew its pictures by name keeps its own draw.
    """

    def __init__(self, root: Path, reporter: Reporter, began_with: str | None = None) -> None:
        self.root, paths = root, find_pictures(root, reporter.say)
        ids = [content_id(path) for path in reporter.track(paths, "Looking for copies", len(paths))]
        self._ids = {path: content for content, path in dict(zip(ids, paths, strict=True)).items()}
        self.paths, self.fingerprint = list(self._ids), _fingerprint(self._ids.values())
        if began_with not in (None, self.fingerprint):
            self._ids = {}
            if self._by_name(paths) != began_with:  # the first release knew fewer formats
                paths = find_images(root, reporter.say, FIRST_EXTENSIONS)
            self.paths, self.fingerprint = paths, self._by_name(paths)
        elif copies := len(paths) - len(self.paths):
            reporter.say(f"Pictures left out, as they are copies of others: {copies:,}")

    def split(
        self, loader: Loader, share: float, seed: int, size: Size
    ) -> tuple[list[Picture], list[Picture]]:
        """The pictures to fit on, and those held out. Too few are cut into parts of at least `size`."""

        def count(pictures: int) -> int:
            return min(max(round(share * pictures), MIN_HELD_OUT), MAX_HELD_OUT)

        ids, wanted = self._ids, count(len(self.paths))
        order = sorted(ids, key=lambda path: draw(ids[path], seed)) or shuffled(self.paths, seed)
        sample = loader.choose(self.root, order, max(2 * wanted, MIN_IMAGES))
        pictures = [Picture(path) for path in self.paths if path not in loader.skipped]
        if len(sample) < MIN_IMAGES:
            pictures = _cut(self.root, pictures, size)
            loader.reporter.say(f"The pictures are few, so they are cut into {len(pictures)} parts.")
            sample, wanted = shuffled(pictures, seed), count(len(pictures))
        held_out = sample[: min(wanted, len(sample) // 2)]
        excluded = set(held_out)
        return [picture for picture in pictures if picture not in excluded], held_out

    def _by_name(self, paths: list[Path]) -> str:
        return _fingerprint(path.relative_to(self.root).as_posix() for path in paths)


def _fingerprint(words: Iterable[str]) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, words))).hexdigest()


def _cut(root: Path, pictures: list[Picture], size: Size) -> list[Picture]:
    """The largest parts of which there are enough."""
    shapes = {picture.path: picture.size() for picture in pictures}
    height, width = sides(size)
    heights = {
        side
        for across, down in shapes.values()
        for k in range(1, MIN_IMAGES + 1)
        for side in (across // k * height // width, down // k)
    }
    for side in sorted({height, *(side for side in heights if side > height)}, reverse=True):
        least = (side * width // height, side)
        parts = [Picture(path, box) for path, shape in shapes.items() for box in _boxes(shape, least)]
        if len(parts) >= MIN_IMAGES:
            return parts
    raise InputError(
        f"{root} holds {len(pictures)} readable images that differ. A conversion needs {MIN_IMAGES}, or "
        f"fewer that have room for {MIN_IMAGES} crops of {size_text(size, grouped=True)} pixels. "
        "A few thousand work well."
    )


def _boxes(shape: tuple[int, int], least: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """Equal parts with at least that width and height, or else the whole."""
    width, height = shape
    columns, rows = width // least[0], height // least[1]
    if not (columns and rows):
        columns = rows = 1
    return [
        (width * x // columns, height * y // rows, width * (x + 1) // columns, height * (y + 1) // rows)
        for y, x in itertools.product(range(rows), range(columns))
    ]


@dataclass(frozen=True)
class Check:
    likeness: dict[Size, Likeness]
    score: float  # the mean of both cosines, with each size weighted by its share of the steps

    def text(self) -> str:
        rows = self.likeness.items()
        return "; ".join(
            f"{row.class_token:.3f}, {row.patches:.3f} at {size_text(size)} px" for size, row in rows
        )


class HeldOut:
    """A few batches' pixels at each fitted size, with the teacher's answers, which are worked out once."""

    def __init__(self, teacher: Encoder, pictures: Sequence[Picture], views: RandomViews) -> None:
        self.teacher, self.views, self.reporter = teacher, views, views.loader.reporter
        self.steps = Counter({size: views.sizes.count(size) for size in by_area(views.sizes)})
        pixels = views.method.checked_batches * views.pixels
        self.pictures = {size: pictures[: max(1, round(pixels / area(size)))] for size in self.steps}
        self._answers: dict[Size, list[tuple[Tensor, Features]]] = {}

    def batches_at(self, size: Size) -> int:
        return -(-len(self.pictures[size]) // self.views.batch_size(size))

    def check(self, model: Backbone) -> Check:
        student, likeness = self.teacher.around(model), {}
        for size in self.steps:
            label = f"Checking at {size_text(size)} px"
            batches = self.reporter.track(self._answered(size), label, self.batches_at(size))
            likeness[size] = Likeness.mean([Likeness.of(wanted, student(x)) for x, wanted in batches])
        total = sum(self.steps[size] * (row.class_token + row.patches) for size, row in likeness.items())
        return Check(likeness, total / (2 * self.steps.total()))

    def _answered(self, size: Size) -> list[tuple[Tensor, Features]]:
        if size not in self._answers:
            batches = self.views.loader.plain_batches(self.pictures[size], size, self.views.batch_size(size))
            batches = self.reporter.track(
                batches, f"Asking the teacher at {size_text(size)} px", self.batches_at(size)
            )
            self._answers[size] = [(images, self.teacher(images)) for images in batches]
        return self._answers[size]
