"""From unlabelled files to batches. Nothing is cached, so memory does not grow with their number."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import normalize, to_tensor

from lisa_models.convert.conversion_folder import PICTURE_FILE, ConversionFolder
from lisa_models.errors import InputError
from lisa_models.pictures.finding import find_images
from lisa_models.pictures.reading import read_image
from lisa_models.training.class_folders import LabelledImages, Say
from lisa_models.training.hardware import Hardware
from lisa_models.training.loading import Preprocessing, evaluation_dataset, load_batches, ordered_draws

MIN_IMAGES = 16
MIN_HELD_OUT, MAX_HELD_OUT = 4, 256
MAX_MOSAIC_SIDE = 4
SMALLEST_CROP = 0.35  # of the largest square's area
MAX_FAILURES_IN_A_ROW = 200
MAX_FAILURES_NAMED = 20


def find_pictures(root: Path) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name a folder that holds pictures.")
    return [
        path
        for path in find_images(root)
        if not (path.name == PICTURE_FILE and path.with_name(ConversionFolder.settings_file).exists())
    ]


def readable_sample(paths: Sequence[Path], count: int, seed: int, say: Say) -> list[Path]:
    """Up to `count` readable pictures, in a seeded order."""
    sample: list[Path] = []
    failures = 0
    for index in np.random.default_rng(seed).permutation(len(paths)):
        if len(sample) == count:
            break
        try:
            read_image(paths[index], short_side=32)
            sample.append(paths[index])
        except InputError as error:
            if (failures := failures + 1) <= MAX_FAILURES_NAMED:
                say(f"Skipped: {error}")
    return sample


def hold_out(
    root: Path, paths: list[Path], share: float, seed: int, say: Say
) -> tuple[list[Path], list[Path]]:
    """The pictures to fit on, and those held out."""
    count = min(max(round(share * len(paths)), MIN_HELD_OUT), MAX_HELD_OUT)
    sample = readable_sample(paths, max(2 * count, MIN_IMAGES), seed, say)
    if len(sample) < MIN_IMAGES:
        raise InputError(
            f"{root} holds {len(sample)} readable images, and a conversion needs at least {MIN_IMAGES}. "
            "A few thousand work well."
        )
    held_out = sample[: min(count, len(sample) // 2)]
    excluded = set(held_out)
    return [path for path in paths if path not in excluded], held_out


def plain_batches(
    paths: Sequence[Path], preprocessing: Preprocessing, size: int, batch_size: int, hardware: Hardware
) -> Iterator[Tensor]:
    """The pictures in order, under the teacher's evaluation transform at `size`."""
    settings = preprocessing | {"input_size": (preprocessing["input_size"][0], size, size)}
    dataset = evaluation_dataset(LabelledImages.unlabelled(paths), settings)
    for images, _ in load_batches(dataset, ordered_draws(len(paths), batch_size, hardware), hardware):
        yield images


class RandomViews(Dataset):
    """A step's batch, which depends only on the seed and the step. All sizes get about as many pixels.

    A picture that is too small is enlarged half the time, and otherwise tiled with others: enlarging gives
    the large objects of a high-resolution photograph, and tiling gives its fine detail.
    """

    def __init__(
        self, paths: Sequence[Path], preprocessing: Preprocessing, sizes: list[int], pixels: int, seed: int
    ) -> None:
        self.paths, self.preprocessing = paths, preprocessing
        self.sizes, self.pixels, self.seed = sizes, pixels, seed
        self._named: set[str] = set()

    def batch_size(self, size: int) -> int:
        return max(1, round(self.pixels / size**2))

    def batches(self, first_step: int, hardware: Hardware, say: Say) -> Iterator[Tensor]:
        steps: Any = itertools.count(first_step)
        pin = hardware.device.type == "cuda"
        for images, failures in DataLoader(
            self, None, sampler=steps, num_workers=hardware.workers, pin_memory=pin
        ):
            if images is None:
                raise InputError(f"hardly any of the images can be read. For one: {failures[-1]}")
            for failure in failures:
                if failure not in self._named and len(self._named) < MAX_FAILURES_NAMED:
                    self._named.add(failure)
                    say(f"Skipped: {failure}")
            yield images.to(hardware.device, non_blocking=True)

    def __getitem__(self, step: int) -> tuple[Tensor | None, list[str]]:
        random = np.random.default_rng([self.seed, step])
        size = self.sizes[step % len(self.sizes)]
        failures: list[str] = []
        pictures = self._pictures(random, math.ceil(size / SMALLEST_CROP**0.5), failures)
        try:
            views = [_view(pictures, size, random) for _ in range(self.batch_size(size))]
        except StopIteration:
            return None, failures
        mode = "L" if self.preprocessing["input_size"][0] == 1 else "RGB"
        pixels = torch.stack([to_tensor(view.convert(mode)) for view in views])
        return normalize(pixels, self.preprocessing["mean"], self.preprocessing["std"]), failures

    def _pictures(self, random: np.random.Generator, side: int, failures: list[str]) -> Iterator[Image.Image]:
        in_a_row = 0
        while in_a_row < MAX_FAILURES_IN_A_ROW:
            try:
                yield read_image(self.paths[int(random.integers(len(self.paths)))], side)
                in_a_row = 0
            except InputError as error:
                failures.append(str(error))
                in_a_row += 1


def _view(pictures: Iterator[Image.Image], size: int, random: np.random.Generator) -> Image.Image:
    first = next(pictures)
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
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
