"""A decoded picture: Pillow's RGB or, past 8 bits, a `DeepImage`; turning it upright, and into sRGB."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image, ImageCms

from lisa_models.errors import InputError

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow makes grey

# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on any of a wrong type.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
LAST_ROW_FIRST, LAST_COLUMN_FIRST = (3, 4, 7, 8), (2, 3, 6, 7)  # once rows and columns are swapped

# The colour space that a profile names in its header, and the Pillow mode that it describes.
PROFILE_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}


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


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def turned_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """A view."""
    values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
    values = values[::-1] if orientation in LAST_ROW_FIRST else values
    return values[:, ::-1] if orientation in LAST_COLUMN_FIRST else values


def turned_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in SIDEWAYS else size


def to_rgb(image: Image.Image) -> Image.Image:
    """Of a picture of at most 8 bits."""
    profile, alpha = image.info.get("icc_profile"), None
    space = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.mode == "La":  # Pillow's only way out of it
        image = image.convert("LA")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    transform = transform_to_srgb(profile, space)
    colours = transform.apply(image.convert(space)) if transform else image.convert("RGB")
    if alpha is None:
        return colours
    colours.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours).convert("RGB")


def deep_to_srgb(shares: np.ndarray, profile: bytes | None) -> np.ndarray:
    """`(H, W, 1 or 3)` in float32, from 0 to 1."""
    is_grey = shares.shape[-1] == 1
    if not profile or not transform_to_srgb(profile, "L" if is_grey else "RGB"):
        return shares
    import imagecodecs  # Pillow's LittleCMS takes 8 bits only

    return imagecodecs.cms_transform(
        np.ascontiguousarray(shares[..., 0] if is_grey else shares),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if is_grey else "rgb",
        outcolorspace="rgb",
    ).clip(0, 1)


@lru_cache(32)
def transform_to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """`None` for sRGB itself, and for a profile that viewers pass over: damaged, or for another mode."""
    if not isinstance(profile, bytes) or PROFILE_MODES.get(profile[16:20]) != mode:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # sRGB has many profiles, which differ by rounding. Its pictures keep the pixels that timm would read.
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    cube = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(cube), int) - np.asarray(cube.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def principal_colours(fitted: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """From features to RGB, 0 to 1, by the first three principal components of `fitted`, `(n, C)`."""
    centred = fitted - fitted.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    low, high = (fitted @ axes).quantile(torch.tensor([0.02, 0.98]), dim=0)
    return lambda features: ((features @ axes - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)
