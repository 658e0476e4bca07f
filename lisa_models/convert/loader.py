"""From pictures to tensors on the device, as the teacher expects them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lisa_models.pictures.framing import Frame, for_timm, normalised, read_for_evaluation
from lisa_models.pictures.opening import open_image
from lisa_models.pictures.picture import AnyImage, check_channels
from lisa_models.pictures.reading import is_huge, read_picture, read_shrinking_huge
from lisa_models.pictures.sizes import Size, sides
from lisa_models.runtime.hardware import Hardware
from lisa_models.training.loading import Preprocessing

CACHE_PIXELS = 2**28


class Picture(NamedTuple):
    """A file, or a part of one that is large enough to count as a picture."""

    path: Path
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom, once upright


class Loader:
    """With `own_scale`, a picture that is large enough is cropped to size, and never shrunk."""

    def __init__(self, preprocessing: Preprocessing, own_scale: bool, hardware: Hardware) -> None:
        self.preprocessing = for_timm(preprocessing)
        self.pixel_range, self.own_scale = preprocessing.get("pixel_range"), own_scale
        self.channels = preprocessing["input_size"][0]
        check_channels(self.channels)
        self.device, self._workers = hardware.device, hardware.workers
        self._whole: dict[tuple[Path, int], AnyImage] = {}  # only the few files that are read in parts

    def read(self, picture: Picture, short_side: int | None = None) -> AnyImage:
        """`short_side` allows a larger picture to be shrunk to it."""
        if picture.box is None:
            return read_picture(picture.path, short_side, self.pixel_range)
        left, top, right, bottom = picture.box
        with open_image(picture.path) as stored:
            spare = (
                min(right - left, bottom - top) // (2 * short_side) if short_side and is_huge(stored) else 1
            )
        shrink = max(spare, 1)
        key = picture.path, shrink
        whole = self._whole.get(key) or self._read_whole(*key)
        if sum(image.width * image.height for image in (whole, *self._whole.values())) <= CACHE_PIXELS:
            self._whole[key] = whole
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
        pin = self.device.type == "cuda"
        return iter(DataLoader(batches, None, sampler=keys, num_workers=self._workers, pin_memory=pin))

    def plain_batches(self, pictures: Sequence[Picture], size: Size, batch_size: int) -> Iterator[Tensor]:
        """The pictures in order, under the teacher's evaluation transform at `size`."""
        batches = _PlainBatches(self, pictures, size, batch_size)
        for images in self.load(batches, range(0, len(pictures), batch_size)):
            yield images.to(self.device, non_blocking=True)


class _PlainBatches(Dataset):
    def __init__(self, loader: Loader, pictures: Sequence[Picture], size: Size, batch_size: int) -> None:
        self.loader, self.pictures, self.size, self.batch_size = loader, pictures, size, batch_size
        settings: Preprocessing = loader.preprocessing | {"input_size": (loader.channels, *sides(size))}
        self.resize_and_crop = Frame(settings)
        self.settings = settings | {"pixel_range": loader.pixel_range}

    def __getitem__(self, first: int) -> Tensor:
        return self.loader.to_batch(map(self._view, self.pictures[first : first + self.batch_size]))

    def _view(self, picture: Picture) -> AnyImage:
        height, width = sides(self.size)
        if self.loader.own_scale:
            image = self.loader.read(picture)
            if image.width >= width and image.height >= height:
                left, top = round((image.width - width) / 2), round((image.height - height) / 2)
                return image.crop((left, top, left + width, top + height))
        elif picture.box:
            image = self.loader.read(picture, max(height, width))
        else:
            image = read_for_evaluation(self.settings, picture.path)
        return self.resize_and_crop(image)
