"""From a folder of pictures to batches on the device, with an account of those that cannot be read."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lisa_models.errors import InputError
from lisa_models.pictures.finding import Say, find_images
from lisa_models.pictures.framing import Frame, Preprocessing, normalised
from lisa_models.pictures.opening import open_image, upright_size
from lisa_models.pictures.picture import AnyImage, check_channels
from lisa_models.pictures.reading import is_huge, read_picture, read_shrinking_huge
from lisa_models.pictures.sizes import Size, area, sides
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter

Item = TypeVar("Item")
CACHE_PIXELS = 2**28
MAX_FAILURES_NAMED = 20
CHECKED_BYTES = 2**24  # a few seconds' decoding. The rest of a larger folder is checked as it is drawn


class Picture(NamedTuple):
    """A file, or a part of one that is large enough to count as a picture."""

    path: Path
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom, once upright

    def size(self) -> tuple[int, int]:
        """Width and height."""
        if self.box is None:
            return upright_size(self.path)
        left, top, right, bottom = self.box
        return right - left, bottom - top


class Loader:
    """With `own_scale`, a picture that is large enough is cropped to size, and never shrunk."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        own_scale: bool,
        hardware: Hardware,
        reporter: Reporter,
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        self.pixel_range, self.own_scale = pixel_range or preprocessing.get("pixel_range"), own_scale
        self.preprocessing = preprocessing | {"pixel_range": self.pixel_range}
        self._is_range_saved = not pixel_range  # with the model
        self.channels = preprocessing["input_size"][0]
        check_channels(self.channels)
        self.device, pin = hardware.device, hardware.device.type == "cuda"
        self._load: Callable = partial(DataLoader, num_workers=hardware.workers, pin_memory=pin)
        self._whole: dict[tuple[Path, int], AnyImage] = {}  # only the few files that are read in parts
        self.reporter = reporter
        self.skipped: dict[Path, str] = {}  # with the reason
        self._counted = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"reporter": None}  # only the main process prints

    def choose(self, root: Path, paths: Sequence[Path], count: int) -> list[Picture]:
        """The first readable pictures, after a word on all that are unreadable or nearly blank."""
        survey(sorted(paths), self.pixel_range, self.reporter.say, is_saved=self._is_range_saved)
        chosen = self.first_readable(paths, count, CHECKED_BYTES)
        self.count_skipped()
        if not chosen:
            raise InputError(f"{root} holds no readable images. For one: {next(iter(self.skipped.values()))}")
        return chosen

    def first_readable(self, paths: Sequence[Path], count: int, check_bytes: int = 0) -> list[Picture]:
        """Up to `count` pictures. Later ones are checked too, until `check_bytes` have been read."""
        readable: list[Picture] = []
        with self.reporter.bar("Reading pictures", min(count, len(paths))) as show:
            for path in paths:
                if len(readable) >= count and check_bytes <= 0:
                    break
                try:
                    self.read(Picture(path), short_side=32)
                    readable.append(Picture(path))
                    check_bytes -= max(path.stat().st_size, 4096)
                except InputError as error:
                    self.skip(path, str(error))
                show(min(len(readable), count))
        return readable[:count]

    def skip(self, path: Path, error: str) -> None:
        if path not in self.skipped and len(self.skipped) < MAX_FAILURES_NAMED:
            self.reporter.say(f"Skipped: {error}")
        self.skipped[path] = error

    def count_skipped(self, processes: int = 1) -> None:
        """Say how many pictures were skipped for each reason, in all processes, if there are new ones."""
        if processes > 1:
            everyone: list[Any] = [None] * processes
            dist.all_gather_object(everyone, self.skipped)
            for path, error in (item for skipped in everyone for item in skipped.items()):
                self.skip(path, error)
        if len(self.skipped) > self._counted:
            self._counted = len(self.skipped)
            reasons = Counter(error.rpartition(f"{path}: ")[2] for path, error in self.skipped.items())
            lines = [f"  {count:,}: {reason}" for reason, count in reasons.most_common(MAX_FAILURES_NAMED)]
            heading = f"Pictures left out, as they cannot be read: {self._counted:,}"
            self.reporter.say("\n".join([heading, *lines]))

    def read(self, picture: Picture, short_side: int | None = None) -> AnyImage:
        """`short_side` allows a larger picture to be shrunk to it."""
        if picture.box is None:
            return read_picture(picture.path, short_side, self.pixel_range)
        with open_image(picture.path) as stored:
            shrink = max(min(picture.size()) // (2 * short_side), 1) if short_side and is_huge(stored) else 1
        key = picture.path, shrink
        whole = self._whole.get(key) or self._read_whole(*key)
        if sum(image.width * image.height for image in (whole, *self._whole.values())) <= CACHE_PIXELS:
            self._whole[key] = whole
        left, top, right, bottom = picture.box
        return whole.crop((left // shrink, top // shrink, right // shrink, bottom // shrink))

    def _read_whole(self, path: Path, shrink: int) -> AnyImage:
        def shrunk(size: tuple[int, int]) -> tuple[int, int]:
            return size[0] // shrink, size[1] // shrink

        return read_shrinking_huge(path, shrunk, pixel_range=self.pixel_range)[0]

    def to_batch(self, images: Iterable[AnyImage]) -> Tensor:
        return torch.stack([normalised(self.preprocessing, image) for image in images])

    def to_photo(self, image: Tensor) -> Tensor:
        """One image of a batch, as `(H, W, 3)` from 0 to 1."""
        mean, std = (torch.tensor(self.preprocessing[key]) for key in ("mean", "std"))
        return (image.permute(1, 2, 0).cpu() * std + mean).clamp(0, 1).expand(-1, -1, 3)

    def load(self, batches: Dataset, keys: Any) -> Iterator[Any]:
        """The items of `batches`, which workers make ahead of their use."""
        return iter(self._load(batches, None, sampler=keys))

    def plain_batches(self, pictures: Sequence[Picture], size: Size, batch_size: int) -> Iterator[Tensor]:
        """The pictures in order, under the teacher's evaluation transform at `size`."""
        frame = Frame(self.preprocessing | {"input_size": (self.channels, *sides(size))})
        for images in self._load(pictures, batch_size, collate_fn=partial(self._plain_batch, frame)):
            yield images.to(self.device, non_blocking=True)

    def at_own_size(self, picture: Picture, stride: int, max_pixels: int) -> Tensor:
        """A batch of one picture, trimmed to whole strides. One of over `max_pixels` is shrunk to fit."""
        full = picture.size()
        factor = min(1, math.sqrt(max_pixels / area(full)))
        width, height = (max(round(side * factor) // stride, 1) * stride for side in full)
        image = self.read(picture, None if self.own_scale else max(round(min(full) * factor), stride))
        fits = image.width >= width and image.height >= height
        view = _centre(image, width, height) if fits else image.resize((width, height))
        return self.to_batch([view]).to(self.device)

    def _plain_batch(self, frame: Frame, pictures: Sequence[Picture]) -> Tensor:
        return self.to_batch(self._plain_view(frame, picture) for picture in pictures)

    def _plain_view(self, frame: Frame, picture: Picture) -> AnyImage:
        _, height, width = frame.preprocessing["input_size"]
        if not self.own_scale:
            return frame(self.read(picture, max(height, width))) if picture.box else frame.read(picture.path)
        image = self.read(picture)
        fits = image.width >= width and image.height >= height
        return _centre(image, width, height) if fits else frame(image)


def _centre(image: AnyImage, width: int, height: int) -> AnyImage:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def find_pictures(root: Path, say: Say) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name a folder that holds pictures.")
    paths = find_images(root, say)
    if not paths:
        raise InputError(f"{root} holds no images. Name a folder that holds some.")
    return paths


def shuffled(items: Sequence[Item], seed: int = 0) -> list[Item]:
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))]
