"""A conversion's pictures: which are held out, the crops that it fits on, and its score on the others."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from lisa_models.compare.likeness import Likeness
from lisa_models.convert.plan import Method, Plan
from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, Features
from lisa_models.pictures.batches import Loader, Picture, find_pictures, shuffled
from lisa_models.pictures.finding import FIRST_EXTENSIONS, content_id, draw, find_images
from lisa_models.pictures.picture import AnyImage, paste
from lisa_models.pictures.sizes import Size, area, by_area, sides, size_text
from lisa_models.runtime.progress import Reporter

MIN_IMAGES = 16
MIN_HELD_OUT, MAX_HELD_OUT = 4, 256
MAX_MOSAIC_SIDE = 4
MAX_CROPS_PER_READING = 4  # at a large picture's own scale, where decoding it costs more than a crop's step
MAX_FAILURES_IN_A_ROW = 200

Failures = list[tuple[Path, str]]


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


class RandomViews(Dataset):
    """A step's batch, which depends only on the seed, the process and the step.

    All sizes get about as many pixels. A picture that is too small is enlarged half the time, and otherwise
    tiled with others: enlarging gives the large objects of a high-resolution photograph, and tiling gives its
    fine detail.
    """

    def __init__(
        self, pictures: Sequence[Picture], loader: Loader, plan: Plan, method: Method, rank: int = 0
    ) -> None:
        self.pictures, self.loader, self.method, self.seeds = pictures, loader, method, (plan.seed, rank)
        self.sizes = method.size_cycle(plan.img_size)
        self.pixels = (plan.batch_size or 1) * area(plan.img_size[0])

    def batch_size(self, size: Size) -> int:
        return max(1, round(self.pixels / area(size)))

    def batches(self, first_step: int) -> Iterator[Tensor]:
        for images, failures in self.loader.load(self, itertools.count(first_step)):
            if images is None:
                raise InputError(f"hardly any of the images can be read. For one: {failures[-1][1]}")
            for path, error in failures:
                self.loader.skip(path, error)
            yield images.to(self.loader.device, non_blocking=True)

    def __getitem__(self, step: int) -> tuple[Tensor | None, Failures]:
        random = np.random.default_rng([*self.seeds, step])
        size = self.sizes[step % len(self.sizes)]
        failures: Failures = []
        pictures = self._pictures(random, size, failures)
        try:
            views = [self._view(pictures, size, random) for _ in range(self.batch_size(size))]
        except StopIteration:
            return None, failures
        return self.loader.to_batch(views), failures

    def _pictures(self, random: np.random.Generator, size: Size, failures: Failures) -> Iterator[AnyImage]:
        own_scale, in_a_row = self.loader.own_scale, 0
        short_side = None if own_scale else math.ceil(max(sides(size)) / self.method.smallest_crop**0.5)
        while in_a_row < MAX_FAILURES_IN_A_ROW:
            picture = self.pictures[int(random.integers(len(self.pictures)))]
            try:
                image = self.loader.read(picture, short_side)
            except InputError as error:
                failures.append((picture.path, str(error)))
                in_a_row += 1
                continue
            in_a_row, room = 0, image.width * image.height // (4 * area(size)) if own_scale else 1
            yield from [image] * min(max(room, 1), MAX_CROPS_PER_READING)

    def _view(self, pictures: Iterator[AnyImage], size: Size, random: np.random.Generator) -> AnyImage:
        first, (height, width) = next(pictures), sides(size)
        if self.loader.own_scale and first.width >= width and first.height >= height:
            left = int(random.integers(first.width - width + 1))
            top = int(random.integers(first.height - height + 1))
            return _flipped(first.crop((left, top, left + width, top + height)), random)
        tiles = min(round(max(width / first.width, height / first.height)), MAX_MOSAIC_SIDE, width, height)
        if tiles < 2 or random.random() < 0.5:
            return self._crop(first, (width, height), width / height, random)
        mosaic: AnyImage = Image.new("RGB", (width, height))
        edges = ([side * index // tiles for index in range(tiles + 1)] for side in mosaic.size)
        for (left, right), (top, bottom) in itertools.product(*map(itertools.pairwise, edges)):
            picture = next(pictures) if left or top else first
            tile = self._crop(picture, (right - left, bottom - top), width / height, random)
            mosaic = paste(mosaic, tile, (left, top))
        return mosaic

    def _crop(
        self, picture: AnyImage, shape: tuple[int, int], aspect: float, random: np.random.Generator
    ) -> AnyImage:
        """A part that is about `aspect` times as wide as high, resized to `shape`."""
        tallest = min(picture.width / aspect, picture.height)
        side = tallest * random.uniform(self.method.smallest_crop, 1) ** 0.5
        stretch = random.uniform(0.87, 1.15)
        width, height = min(side * aspect * stretch, picture.width), min(side / stretch, picture.height)
        left, top = random.random() * (picture.width - width), random.random() * (picture.height - height)
        crop = picture.resize(shape, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        return _flipped(crop, random)


def _flipped(image: AnyImage, random: np.random.Generator) -> AnyImage:
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


class HeldOut:
    """A few batches' pixels at each fitted size, with the teacher's answers, which are worked out once."""

    def __init__(self, teacher: Encoder, pictures: Sequence[Picture], views: RandomViews) -> None:
        self.teacher, self.views, self.reporter = teacher, views, views.loader.reporter
        sizes, pixels = by_area(views.sizes), views.method.checked_batches * views.pixels
        self.pictures = {size: pictures[: max(1, round(pixels / area(size)))] for size in sizes}
        self._answers: dict[Size, list[tuple[Tensor, Features]]] = {}

    def batches_at(self, size: Size) -> int:
        return math.ceil(len(self.pictures[size]) / self.views.batch_size(size))

    def check(self, model: nn.Module) -> dict[Size, Likeness]:
        student, likeness = self.teacher.around(model), {}
        for size, pictures in self.pictures.items():
            label, count = f"at {size_text(size)} px", self.batches_at(size)
            if size not in self._answers:
                batches = self.views.loader.plain_batches(pictures, size, self.views.batch_size(size))
                batches = self.reporter.track(batches, f"Asking the teacher {label}", count)
                self._answers[size] = [(images, self.teacher(images)) for images in batches]
            answered = self.reporter.track(self._answers[size], f"Checking {label}", count)
            likeness[size] = Likeness.mean([Likeness.of(wanted, student(x)) for x, wanted in answered])
        return likeness

    def score(self, likeness: dict[Size, Likeness]) -> float:
        """The mean of both cosines, with each size weighted by its share of the steps."""
        return fmean(likeness[size].class_token + likeness[size].patches for size in self.views.sizes) / 2
