"""A whole photograph as a model's input. Nothing is cropped, so that every point has a patch."""

from typing import Any

from PIL import Image
from timm.data import str_to_pil_interp
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import preprocessing_of

MAX_PIXELS = 4096 * 8192


def input_size(model: Backbone, image: Image.Image, short_side: int | None) -> tuple[int, int]:
    """Height and width: the image's shape, rounded to whole patches of the coarsest level."""
    short_side = min(model.img_size) if short_side is None else short_side
    if not short_side >= 1:
        raise InputError(f"img_size must be at least 1, got {short_side!r}")
    step, zoom = model.reductions[-1], short_side / min(image.size)
    width, height = (step * max(1, round(side * zoom / step)) for side in image.size)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the input would be {width}x{height}, and the limit is {MAX_PIXELS:,} pixels. "
            "Crop the image, or give a smaller size."
        )
    return height, width


def to_pixels(model: Any, image: Image.Image, short_side: int | None) -> Tensor:
    """`(C, H, W)`, with the model's own interpolation and statistics."""
    if model.in_chans not in (1, 3):
        raise InputError(
            f"the model takes {model.in_chans} channels, which no photograph has. "
            "Call attention_maps with a tensor."
        )
    config = preprocessing_of(model, model.pretrained_cfg)
    height, width = input_size(model, image, short_side)
    image = image.convert("RGB" if model.in_chans == 3 else "L")
    image = image.resize((width, height), str_to_pil_interp(config["interpolation"]))
    return normalize(to_tensor(image), config["mean"], config["std"])
