"""A picture on its way to a model: a Pillow image in RGB or, past 8 bits, a `DeepImage`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from lisa_models.errors import InputError

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow makes grey


@dataclass(frozen=True)
class DeepImage:
    """Pillow has no colour mode of over 8 bits. These methods do what its own of the same names do."""

    values: np.ndarray  # (H, W, 1 or 3) in float32, from 0 for black to 255 for white

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def height(self) -> int:
        return self.values.shape[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def crop(self, box: tuple[int, int, int, int]) -> "DeepImage":
        """`box` lies inside the picture."""
        left, top, right, bottom = box
        return DeepImage(self.values[top:bottom, left:right])

    def resize(
        self,
        size: tuple[int, int],
        resample: int = Image.Resampling.BICUBIC,
        box: tuple[float, float, float, float] | None = None,
    ) -> "DeepImage":
        values = self._by_band(lambda band: band.resize(size, resample, box))
        return DeepImage(values.clip(0, 255, out=values))

    def transpose(self, method: Image.Transpose) -> "DeepImage":
        return DeepImage(self._by_band(lambda band: band.transpose(method)))

    def _by_band(self, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
        bands = map(Image.fromarray, np.moveaxis(self.values, -1, 0))
        return np.dstack([np.asarray(change(band)) for band in bands])


AnyImage = Image.Image | DeepImage


def from_array(pixels: np.ndarray) -> AnyImage:
    """The inverse of `np.asarray`."""
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else DeepImage(pixels)


def to_array(image: AnyImage, channels: int = 3) -> np.ndarray:
    """`(H, W, channels)` from 0 to 255, in 8 bits or in float32. It may be read-only."""
    check_channels(channels)
    if isinstance(image, DeepImage):
        values = image.values @ LUMA if image.values.shape[-1] > channels else image.values
        return np.broadcast_to(values, (image.height, image.width, channels))
    mode = "L" if channels == 1 else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def to_tensor(image: AnyImage, channels: int = 3) -> torch.Tensor:
    """`(channels, H, W)` from 0 to 1."""
    pixels = np.array(to_array(image, channels).transpose(2, 0, 1), np.float32, order="C")
    return torch.from_numpy(pixels).div_(255)


def for_display(image: AnyImage) -> Image.Image:
    if isinstance(image, DeepImage):
        return Image.fromarray(to_array(image).round().astype(np.uint8))
    return image


def paste(canvas: AnyImage, image: AnyImage, corner: tuple[int, int]) -> AnyImage:
    """The canvas with `image`, which fits, at `corner`. It is drawn on, unless it has to become deep."""
    if isinstance(canvas, Image.Image):
        if isinstance(image, Image.Image):
            canvas.paste(image, corner)
            return canvas
        canvas = DeepImage(np.array(canvas, np.float32))
    left, top = corner
    canvas.values[top : top + image.height, left : left + image.width] = np.asarray(image)
    return canvas


def check_channels(channels: int) -> None:
    if channels not in (1, 3):
        raise InputError(f"the model takes {channels} channels, and image files give 3 (RGB) or 1 (grey).")
