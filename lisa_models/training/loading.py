"""From image files to batches. A batch depends only on the seed and its step, so runs resume anywhere."""

import itertools
import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.heap import BufferWrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import InterpolationMode, v2

from lisa_models.errors import InputError
from lisa_models.pictures.class_folders import LabelledImages
from lisa_models.pictures.framing import Frame, Preprocessing, for_timm, normalised
from lisa_models.pictures.picture import AnyImage, DeepImage, from_array, to_tensor
from lisa_models.pictures.reading import read_picture
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.recipe import Augment

CACHE_BYTES = 2**30

Batch = tuple[Tensor, Tensor]
# The readable images, their labels, and for every draw the reason that it failed, if it did.
PartialBatch = tuple[Tensor, Tensor, list[InputError | None]]
Draw = tuple[int, int | None]  # an image's index, and the seed of its augmentation
Layout = list[tuple[int, int, tuple[int, ...], np.dtype]]  # each cached image's index, offset, shape and type

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    Augment.light: {"scale": (0.5, 1.0)},
    Augment.strong: {"scale": (0.25, 1.0), "auto_augment": "rand-m7-mstd0.5-inc1", "re_prob": 0.25},
}


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class ImageDataset(Dataset):
    """`decode` gives the same image every time, so its results can be kept; `finish` may be random."""

    def __init__(
        self, images: LabelledImages, decode: Callable[[Path], AnyImage], finish: Callable[[AnyImage], Tensor]
    ) -> None:
        self.images, self.decode, self.finish = images, decode, finish
        self.cache = PixelCache()

    def __len__(self) -> int:
        return len(self.images.paths)

    @property
    def is_cached(self) -> bool:
        return len(self.cache) == len(self)

    def __getitem__(self, draw: Draw) -> tuple[Tensor, int] | InputError:
        index, seed = draw
        pixels = self.cache[index] if index in self.cache else self._pixels(index)
        if isinstance(pixels, InputError):
            return pixels  # raised in a worker, it would come back wrapped in a traceback
        if seed is not None:  # timm's transforms draw from all three
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        return self.finish(from_array(pixels)), self.images.labels[index]

    def batches(self, draws: Iterable[list[Draw]], hardware: Hardware) -> Iterator[Batch]:
        """Images and labels, on the device. An unreadable image raises."""
        for images, labels, failures in self.partial_batches(draws, hardware):
            for failure in filter(None, failures):
                raise failure
            yield images, labels

    def partial_batches(self, draws: Iterable[list], hardware: Hardware) -> Iterator[PartialBatch]:
        if hardware.workers and multiprocessing.get_start_method() == "forkserver":
            # Otherwise each worker imports torch and timm anew, one after the other.
            multiprocessing.set_forkserver_preload(["__main__", __name__])
        device, pin = hardware.device, hardware.device.type == "cuda"
        loader = DataLoader(
            self, batch_sampler=draws, collate_fn=_collate, num_workers=hardware.workers, pin_memory=pin
        )
        for images, labels, failures in loader:
            yield images.to(device, non_blocking=True), labels.to(device), failures

    def preload(self, reporter: Reporter, check_all: bool) -> list[InputError]:
        """Keep as many decoded images as fit in `CACHE_BYTES`, and return the failures."""
        failures, used = [], 0
        for index, pixels in enumerate(reporter.track(self._decode_all(), "Reading images", len(self))):
            if isinstance(pixels, InputError):
                failures.append(pixels)
            elif (used := used + pixels.nbytes) <= CACHE_BYTES:
                self.cache[index] = pixels
            elif not check_all:
                break
        return failures

    def _decode_all(self) -> Iterator[np.ndarray | InputError]:
        chunk = 256  # bounds the memory in flight, and the wait after Ctrl-C
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(self), chunk):
                yield from pool.map(self._pixels, range(start, min(start + chunk, len(self))))

    def _pixels(self, index: int) -> np.ndarray | InputError:
        try:
            return np.asarray(self.decode(self.images.paths[index]))
        except InputError as error:
            return error


def _collate(samples: list) -> PartialBatch:
    readable = [sample for sample in samples if not isinstance(sample, InputError)]
    images, labels = default_collate(readable) if readable else (torch.empty(0), torch.empty(0))
    return images, labels, [sample if isinstance(sample, InputError) else None for sample in samples]


class PixelCache(dict[int, np.ndarray]):
    """A forked worker shares it as it is. Under `spawn` and `forkserver` it is pickled, as shared memory.

    The standard library's memory has no name to leave behind, and goes to disk if `/dev/shm` is too small.
    """

    def __init__(self) -> None:
        self._memory: Any = None
        self._layout: Layout = []

    def __reduce__(self) -> tuple[Callable, tuple]:
        if len(self._layout) != len(self):
            self._move_to_shared_memory()
        return _attach, (self._memory, self._layout)

    def _move_to_shared_memory(self) -> None:
        *offsets, size = itertools.accumulate((pixels.nbytes for pixels in self.values()), initial=0)
        self._memory = BufferWrapper(size)
        self._layout = [
            (index, at, self[index].shape, self[index].dtype) for index, at in zip(self, offsets, strict=True)
        ]
        for index, shared in _attach(self._memory, self._layout).items():
            shared[:] = self[index]
            self[index] = shared


def _attach(memory: Any, layout: Layout) -> dict[int, np.ndarray]:
    buffer = memory.create_memoryview() if layout else None
    return {index: np.ndarray(shape, dtype, buffer, offset) for index, offset, shape, dtype in layout}


def evaluation_dataset(images: LabelledImages, preprocessing: Preprocessing) -> ImageDataset:
    """Exactly timm's evaluation transform, so that scores carry over to anyone who loads the model."""
    return ImageDataset(images, Frame(preprocessing).read, partial(normalised, preprocessing))


def training_dataset(
    images: LabelledImages, preprocessing: Preprocessing, augment: str, flip: bool, crop_aspect: float = 1.0
) -> ImageDataset:
    if augment == Augment.none:
        return evaluation_dataset(images, preprocessing)
    finish = Augmentation(preprocessing, augment, flip, crop_aspect)
    read = partial(read_picture, short_side=finish.short_side, pixel_range=preprocessing.get("pixel_range"))
    return ImageDataset(images, read, finish)


class Augmentation:
    """timm's training transform. Random crops are about `crop_aspect` times as wide as high."""

    def __init__(self, preprocessing: Preprocessing, augment: str, flip: bool, crop_aspect: float) -> None:
        settings = for_timm(preprocessing) | AUGMENTATIONS[augment]
        settings |= {"ratio": (3 / 4 * crop_aspect, 4 / 3 * crop_aspect), "hflip": 0.5 * flip}
        settings |= {"is_training": True, "color_jitter": 0.0, "separate": True}
        self._channels = preprocessing["input_size"][0]
        self._crop, self._distort, self._normalise = create_transform(**settings)
        # The smallest crop of a square image of this side still fills the input.
        self.short_side = round(max(preprocessing["input_size"][1:]) / settings["scale"][0] ** 0.5)
        # A deep picture goes as a tensor, which has fewer filters and which timm's RandAugment refuses.
        if settings.get("interpolation", "bilinear") != "bilinear":
            settings["interpolation"] = "bicubic"
        self._deep_crop = create_transform(**settings)[0]
        self._deep_distort = v2.Identity()
        if "auto_augment" in settings:  # timm makes each of its two changes half the time, at 7 of 10
            self._deep_distort = v2.RandAugment(1, 7, 11, InterpolationMode.BILINEAR, list(settings["mean"]))

    def __call__(self, image: AnyImage) -> Tensor:
        if isinstance(image, DeepImage):
            crop = self._deep_crop(to_tensor(image, self._channels)).clamp(0, 1)
            return self._normalise(self._deep_distort(crop))
        return self._normalise(to_tensor(self._distort(self._crop(image)), self._channels))


class ShuffledBatches:
    """A whole run's batches. Processes split each one, and an epoch leaves out its incomplete last batch."""

    def __init__(self, num_images: int, batch_size: int, epochs: int, seed: int) -> None:
        self.num_images, self.seed = num_images, seed
        self.batch_size = min(batch_size, num_images)
        self.steps_per_epoch = num_images // self.batch_size
        self.total_steps = epochs * self.steps_per_epoch

    def draws(self, first_step: int, hardware: Hardware) -> Iterator[list[Draw]]:
        for step in range(first_step, self.total_steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or step == first_step:
                generator = np.random.default_rng([self.seed, epoch])
                order = generator.permutation(self.num_images)
                seeds = generator.integers(2**32, size=self.num_images)
            start = position * self.batch_size
            share = slice(start + hardware.rank, start + self.batch_size, hardware.world_size)
            yield list(zip(order[share].tolist(), seeds[share].tolist(), strict=True))


def ordered_draws(indices: range, batch_size: int) -> list[list[Draw]]:
    draws: list[Draw] = [(index, None) for index in indices]
    return [draws[start : start + batch_size] for start in range(0, len(draws), batch_size)]
