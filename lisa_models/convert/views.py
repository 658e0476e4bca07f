"""The random crops that a student is fitted on. Memory does not grow with the number of pictures."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lisa_models.convert.plan import Method, Plan
from lisa_models.errors import InputError
from lisa_models.pictures.batches import Loader, Picture
from lisa_models.pictures.picture import AnyImage, paste
from lisa_models.pictures.sizes import Size, area, sides

MAX_MOSAIC_SIDE = 4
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
            left, top = (
                int(random.integers(room + 1)) for room in (first.width - width, first.height - height)
            )
            return _flipped(first.crop((left, top, left + width, top + height)), random)
        tiles = min(round(max(width / first.width, height / first.height)), MAX_MOSAIC_SIDE, width, height)
        if tiles < 2 or random.random() < 0.5:
            return self._crop(first, (width, height), width / height, random)
        mosaic: AnyImage = Image.new("RGB", (width, height))
        edges = ([side * index // tiles for index in range(tiles + 1)] for side in mosaic.size)
        for (left, right), (top, bottom) in itertools.product(*map(itertools.pairwise, edges)):
            picture = next(pictures) if left or top else first
            mosaic = paste(
                mosaic, self._crop(picture, (right - left, bottom - top), width / height, random), (left, top)
            )
        return mosaic

    def _crop(
        self, picture: AnyImage, shape: tuple[int, int], aspect: float, random: np.random.Generator
    ) -> AnyImage:
        """A part that is about `aspect` times as wide as high, resized to `shape`."""
        tallest = min(picture.width / aspect, picture.height)
        side, stretch = (
            tallest * random.uniform(self.method.smallest_crop, 1) ** 0.5,
            random.uniform(0.87, 1.15),
        )
        width, height = min(side * aspect * stretch, picture.width), min(side / stretch, picture.height)
        left, top = random.random() * (picture.width - width), random.random() * (picture.height - height)
        crop = picture.resize(shape, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        return _flipped(crop, random)


def _flipped(image: AnyImage, random: np.random.Generator) -> AnyImage:
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
