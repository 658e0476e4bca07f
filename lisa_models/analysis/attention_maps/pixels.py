"""A whole photograph as a model's input. Nothing is cropped, so that every point has a patch."""

from typing import Any

from timm.data import str_to_pil_interp
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import preprocessing_of
from lisa_models.pictures.colour import to_rgb
from lisa_models.pictures.framing import normalised
from lisa_models.pictures.picture import AnyImage, DeepImage
from lisa_models.pictures.sizes import Size

MAX_PIXELS = 4096 * 8192


def input_size(model: Backbone, photo_size: tuple[int, int], img_size: Size | None) -> tuple[int, int]:
    """Height and width, rounded to whole patches of the coarsest level. One number is the short side."""
    asked: Any = min(model.img_size) if img_size is None else img_size
    is_pair = isinstance(asked, tuple | list)
    if not (len(asked) == 2 and min(asked) >= 1 if is_pair else asked >= 1):
        raise InputError(f"img_size must be at least 1, as a short side or (height, width), got {asked!r}")
    sides = asked if is_pair else [side * (asked / min(photo_size)) for side in photo_size[::-1]]
    step = model.reductions[-1]
    height, width = (step * max(1, round(side / step)) for side in sides)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the input would be {width}x{height}, and the limit is {MAX_PIXELS:,} pixels. "
            "Crop the image, or give a smaller size."
        )
    return height, width


def to_pixels(model: Backbone, image: AnyImage, size: tuple[int, int]) -> Tensor:
    """`(C, H, W)`, with the model's own interpolation and statistics."""
    if model.in_chans not in (1, 3):
        raise InputError(
            f"the model takes {model.in_chans} channels, which no photograph has. "
            "Call attention_maps with a tensor."
        )
    config = preprocessing_of(model, model.pretrained_cfg)
    if not isinstance(image, DeepImage):
        if image.mode.startswith(("I", "F")):
            raise InputError(
                "Pillow would clip pixels of over 8 bits. Give the model's input as a tensor, "
                "such as lisa_models.pictures.framing.read_input gives."
            )
        if image.mode != "RGB" or image.info.get("icc_profile"):  # or Pillow would copy it for nothing
            image = to_rgb(image)
    image = image.resize(size[::-1], str_to_pil_interp(config["interpolation"]))
    return normalised(config, image)
