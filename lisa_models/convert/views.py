"""The random crops that a student is fitted on. Memory does not grow with the number of pictures."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lisa_models.convert.choosing import Skipped
from lisa_models.convert.loader import Loader, Picture
from lisa_models.convert.plan import Plan
from lisa_models.errors import InputError

MAX_MOSAIC_SIDE = 4
SMALLEST_CROP = 0.35  # of the largest square's area
MAX_CROPS_PER_READING = 4  # at a large picture's own scale, where decoding it costs more than a crop's step
MAX_FAILURES_IN_A_ROW = 200

Failures = list[tuple[Path, str]]


class RandomViews(Dataset):
    """A step's batch, which depends only on the seed, the process and the step.

    All sizes get about as many pixels. A picture that is too small is enlarged half the time, and otherwise
    tiled with others: enlarging gives the large objects of a high-resolution photograph, and tiling gives its
    fine detail.
    """

    def __init__(
        self, pictures: Sequence[Picture], loader: Loader, skipped: Skipped, plan: Plan, rank: int = 0
    ) -> None:
        self.pictures, self.loader, self.skipped, self.seeds = pictures, loader, skipped, (plan.seed, rank)
        self.sizes, self.pixels = plan.size_cycle(), (plan.batch_size or 1) * plan.img_size[0] ** 2

    def batch_size(self, size: int) -> int:
        return max(1, round(self.pixels / size**2))

    def batches(self, first_step: int) -> Iterator[Tensor]:
        for images, failures in self.loader.load(self, itertools.count(first_step)):
            if images is None:
                raise InputError(f"hardly any of the images can be read. For one: {failures[-1][1]}")
            for path, error in failures:
                self.skipped.add(path, error)
            yield images.to(self.loader.device, non_blocking=True)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"skipped": None}  # it prints, which only the main process does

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

    def _pictures(self, random: np.random.Generator, size: int, failures: Failures) -> Iterator[Image.Image]:
        own_scale, in_a_row = self.loader.own_scale, 0
        while in_a_row < MAX_FAILURES_IN_A_ROW:
            picture = self.pictures[int(random.integers(len(self.pictures)))]
            try:
                image = self.loader.read(picture, None if own_scale else math.ceil(size / SMALLEST_CROP**0.5))
            except InputError as error:
                failures.append((picture.path, str(error)))
                in_a_row += 1
                continue
            in_a_row, room = 0, image.width * image.height // (4 * size**2) if own_scale else 1
            yield from [image] * min(max(room, 1), MAX_CROPS_PER_READING)

    def _view(self, pictures: Iterator[Image.Image], size: int, random: np.random.Generator) -> Image.Image:
        first = next(pictures)
        if self.loader.own_scale and min(first.size) >= size:
            left, top = (int(random.integers(side - size + 1)) for side in first.size)
            return _flipped(first.crop((left, top, left + size, top + size)), random)
        tiles = min(round(size / min(first.size)), MAX_MOSAIC_SIDE, size)
        if tiles < 2 or random.random() < 0.5:
            return _crop(first, (size, size), random)
        mosaic = Image.new("RGB", (size, size))
        spans = list(itertools.pairwise(size * index // tiles for index in range(tiles + 1)))
        for (left, right), (top, bottom) in itertools.product(spans, spans):
            picture = next(pictures) if left or top else first
            mosaic.paste(_crop(picture, (right - left, bottom - top), random), (left, top))
        return mosaic


def _crop(picture: Image.Image, shape: tuple[int, int], random: np.random.Generator) -> Image.Image:
    side, stretch = min(picture.size) * random.uniform(SMALLEST_CROP, 1) ** 0.5, random.uniform(0.87, 1.15)
    width, height = min(side * stretch, picture.width), min(side / stretch, picture.height)
    left, top = random.random() * (picture.width - width), random.random() * (picture.height - height)
    crop = picture.resize(shape, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    return _flipped(crop, random)


def _flipped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
