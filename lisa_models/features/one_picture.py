"""`lisa features` for one picture, in Python."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.features.extractor import Extractor
from lisa_models.features.options import MAX_PATCHES, Options
from lisa_models.pictures.opening import upright
from lisa_models.pictures.picture import to_rgb
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Precision, choose_hardware


def extract_features(
    model: str | os.PathLike,
    picture: str | os.PathLike | Image.Image,
    *,
    attention: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
    layers: Sequence[int] = (-1,),
    dtype: str = "fp32",
    img_size: int | tuple[int, int] | None = None,
    scale: float | None = None,
    tile: int | None = None,
    overlap: int | None = None,
    max_patches: int = MAX_PATCHES,
    pixel_range: Sequence[float] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors that `lisa features` would write, `patches` and `pooled`, and their metadata.

    Args:
        model: a pretrained model's name, a Hugging Face name or a folder. Each call opens it anew.
        picture: a file, or a Pillow image of 8 bits.
        attention: `"landmark"` or `"softmax"`. By default a ViT's softmax becomes landmark attention.
        model_kwargs: landmark attention's options, and any that one of timm's own models must be built with.
        layers: blocks, or a pyramid's stages. The deepest is `patches`, and the others `patches.N`.
        dtype: of the result: `"fp32"`, `"fp16"` or `"bf16"`.
        img_size: resize to this side, or to this height and width. By default the picture keeps its size.
        scale: resize by this factor.
        tile: cut a larger picture into tiles of this side, in pixels, and blend their maps.
        overlap: the least that tiles share, in pixels; by default an eighth of a tile.
        max_patches: a picture or tile of more patches is refused.
        pixel_range: the values of black and white in a file of over 8 bits.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`; by default a CUDA GPU if there is one.
        precision: of the arithmetic; by default fp32 on a CPU, and mixed on a CUDA GPU.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a name or a folder, not a {type(model).__name__}; save it in a folder")
    if not isinstance(picture, str | os.PathLike | Image.Image):
        raise TypeError(f"picture is a path or a Pillow image, not a {type(picture).__name__}")
    if precision not in list(Precision):
        raise InputError(f"precision= takes one of {', '.join(Precision)}; not {precision!r}.")
    options = Options(
        attention=attention,
        model_kwargs=model_kwargs or {},
        layers=layers,
        dtype=dtype,
        img_size=(img_size, img_size) if isinstance(img_size, int) else img_size,
        scale=scale,
        tile=tile,
        overlap=overlap,
        max_patches=max_patches,
        pixel_range=pixel_range,
    )
    hardware = choose_hardware(str(device), Precision(precision))
    extractor = Extractor(os.fspath(model), options, hardware, warnings.warn)
    if isinstance(picture, Image.Image):
        if pixel_range or picture.mode.startswith(("I", "F")):
            raise InputError(
                "pixels of over 8 bits, and pixel_range=, need the picture's file. Give its path."
            )
        extractor.check_size("the picture", picture.height, picture.width)
        return extractor.extract("the picture", to_rgb(upright(picture)))
    path = Path(picture)
    extractor.check_file(path)
    survey([path], extractor.pixel_range, warnings.warn, options.pixel_range_hint)
    return extractor.extract(str(path), extractor.read(path))
