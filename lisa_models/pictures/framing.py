"""How timm's evaluation transform frames a picture. Pictures' sizes are width and height, as in Pillow."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from timm.data import create_transform, str_to_pil_interp
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.functional import normalize

from lisa_models.pictures.picture import AnyImage, DeepImage, paste, to_tensor
from lisa_models.pictures.reading import read_shrinking_huge
from lisa_models.pictures.sizes import MAX_IMAGE_SIDE
from lisa_models.pictures.survey import PictureStats

# timm's data config (input_size, mean, std, crop_pct, crop_mode, interpolation), and any pixel_range
Preprocessing = dict[str, Any]
MUCH = 1 / 3  # of a picture's area
SIMILAR_SHAPES = 0.9  # the ratio of two aspect ratios, above which a change of shape would gain little


class Frame:
    """The resizing and the crop of timm's evaluation transform, which itself takes 8 bits only."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._timms = Compose(create_transform(**for_timm(preprocessing)).transforms[:-2])

    def read(self, path: str | os.PathLike) -> AnyImage:
        """A huge picture comes resized already, which leaves the transform only its crop."""
        settings = self.preprocessing
        size_for, resample = partial(resized_size, settings), str_to_pil_interp(settings["interpolation"])
        return self(read_shrinking_huge(path, size_for, resample, settings.get("pixel_range"))[0])

    def __call__(self, image: AnyImage) -> AnyImage:
        if not isinstance(image, DeepImage):
            return self._timms(image)
        settings = self.preprocessing
        image = image.resize(resized_size(settings, image.size), str_to_pil_interp(settings["interpolation"]))
        _, height, width = settings["input_size"]
        spare = image.width - width, image.height - height
        left, top = (max(0, round(side / 2)) for side in spare)
        image = image.crop((left, top, min(left + width, image.width), min(top + height, image.height)))
        if image.size == (width, height):
            return image
        fill = settings["mean"] if settings["crop_mode"] == "border" else 0
        canvas = DeepImage(np.full((height, width, 3), np.round(255 * np.array(fill, np.float32))))
        return paste(canvas, image, (max(0, -spare[0] // 2), max(0, -spare[1] // 2)))


def read_input(
    path: str | os.PathLike, data_config: dict[str, Any], pixel_range: Sequence[float] | None = None
) -> Tensor:
    """A file as a model's input, `(C, H, W)`: timm's evaluation transform, at the file's full depth.

    Args:
        data_config: from `timm.data.resolve_model_data_config`.
        pixel_range: the values of black and white in a file of over 8 bits.
    """
    settings = data_config | {"pixel_range": pixel_range}
    return normalised(settings, Frame(settings).read(path))


def normalised(preprocessing: Preprocessing, image: AnyImage) -> Tensor:
    pixels = to_tensor(image, preprocessing["input_size"][0])
    return normalize(pixels, preprocessing["mean"], preprocessing["std"], inplace=True)


def for_timm(preprocessing: Preprocessing) -> dict[str, Any]:
    return {name: value for name, value in preprocessing.items() if name != "pixel_range"}


def resized_size(preprocessing: Preprocessing, size: tuple[int, int]) -> tuple[int, int]:
    """The size to which a picture is resized, before its centre is cut out."""
    height, width = (math.floor(side / preprocessing["crop_pct"]) for side in preprocessing["input_size"][1:])
    mode = preprocessing["crop_mode"]
    if mode == "squash":
        return width, height
    if mode == "center" and width == height:  # torchvision rounds down
        return width * size[0] // min(size), height * size[1] // min(size)
    shrink = (max if mode == "border" else min)(size[0] / width, size[1] / height)
    return max(1, round(size[0] / shrink)), max(1, round(size[1] / shrink))


def share_cropped(preprocessing: Preprocessing, size: tuple[int, int]) -> float:
    (_, height, width), resized = preprocessing["input_size"], resized_size(preprocessing, size)
    return 1 - min(1, width / resized[0]) * min(1, height / resized[1])


def crop_note(preprocessing: Preprocessing, sample: Sequence[PictureStats], step: int) -> str | None:
    """On a typical one of the pictures that lose much. The size that it suggests is in whole `step`s."""
    _, height, width = preprocessing["input_size"]

    def loses_much(one: PictureStats) -> bool:
        ratio = one.size[0] * height / (one.size[1] * width)
        return min(ratio, 1 / ratio) < SIMILAR_SHAPES and share_cropped(preprocessing, one.size) > MUCH

    cropped = sorted(filter(loses_much, sample), key=lambda one: one.size[0] / one.size[1])
    if not cropped or preprocessing["crop_mode"] != "center":
        return None
    typical = cropped[len(cropped) // 2]
    zoom = min(min(height, width) / min(typical.size), MAX_IMAGE_SIDE // step * step / max(typical.size))
    across, down = (step * max(1, round(side * zoom / step)) for side in typical.size)
    example = f", such as {down}x{across}," if (down, across) != (height, width) else ""
    return (
        f"Note: the {height}x{width} crop leaves out {share_cropped(preprocessing, typical.size):.0%} of "
        f"{typical.path}. --img-size HxW{example} can follow its shape, and `lisa features` takes it whole."
    )
