"""Trying a model on photographs. Noise would not do: in bf16, SigLIP loses far more on real pictures."""

from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, cosines, encoder_of, vision_tower
from lisa_models.models.backbone import Backbone
from lisa_models.pictures.reading import read_normalised

PHOTOGRAPHS = ("china.jpg", "flower.jpg")  # scikit-learn's samples
SIDE = 224  # for a model that takes any size


def cosine(original: Any, model: Any, pictures: Tensor | None) -> float | None:
    """`None` for a model whose input and features we cannot tell."""
    try:
        encoder = encoder_of(original)
        batch = _photographs(encoder) if pictures is None else pictures
        wanted = encoder(batch)
    except Exception as error:  # it may want text too, as CLIP does, or answer in another form
        if pictures is None:
            return None
        raise InputError(
            f"cannot read this model's features of those pictures ({error}). Leave out pictures=, or give "
            "a vision model and a batch that it takes."
        ) from None
    return torch.cat(cosines(wanted, encoder.around(model)(batch))).min().item()


def _photographs(encoder: Encoder) -> Tensor:
    model = encoder.model
    if isinstance(model, Backbone):
        channels, size = model.in_chans, max(SIDE // encoder.stride * encoder.stride, model.smallest_side())
    elif hasattr(model, "patch_embed"):
        channels, size = model.in_chans, model.patch_embed.img_size
    else:
        config = vision_tower(model)[1].config
        channels, size = config.num_channels, config.image_size
    usual = {"input_size": (3,), "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    own = getattr(model, "pretrained_cfg", {})
    settings = usual | {name: own[name] for name in ("mean", "std") if len(own.get(name, ())) == 3}
    folder = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images")))
    colours = torch.cat([read_normalised(folder / name, to_2tuple(size), settings) for name in PHOTOGRAPHS])
    return colours[:, torch.arange(channels) % 3]
