"""What a config must know of its backbone, from the model's name or folder alone."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import resolve_data_config
from torch import nn

from lisa_models.errors import InputError
from lisa_models.loading.names import resolve
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.models.build import making_weights
from lisa_models.models.lisa_pvt import PyramidVisionTransformer
from lisa_models.storage.repository import FOLDER_PREFIX

_KINDS = "Name a model from `lisa list`, a ViT of timm's or of Hugging Face, or a saved model's folder"


def describe_backbone(name: str | Path, **options: Any) -> dict[str, Any]:
    """The `backbone` settings that load a model, and what the rest of a config must know of it.

    That is the `widths` and `strides` of the backbone's outputs, and the pixels' `mean` and `std`. A pyramid
    gives each of its stages, and a ViT its last block alone.

    Args:
        name: a name from `lisa list`, a saved model's folder, or anything that `describe_vit` takes.
            A name without published weights starts from scratch.
        **options: for `LiSABackbone`, such as `attention="softmax"` or `drop_path_rate=0.1`.
    """
    settings, model, statistics = _outline(str(name), options)
    levels = model.feature_info
    # The hosts' own dense backbones normalise each output, all but PVT.
    settings = {"out_norm": not isinstance(model, PyramidVisionTransformer), **settings}
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        settings.setdefault("sync_bn", True)
    if _is_vit(model):
        settings.setdefault("out_indices", [-1])
    taken = [levels[index] for index in np.atleast_1d(settings.get("out_indices", range(len(levels))))]
    return {
        "widths": [level["num_chs"] for level in taken],
        "strides": [level["reduction"] for level in taken],
        **statistics,
        "backbone": settings,
    }


def describe_vit(name: str | Path, **options: Any) -> dict[str, Any]:
    """A ViT's `width`, `patch`, `depth`, pixel `mean` and `std`, and the `backbone` settings that load it.

    Args:
        name: one of our pretrained ViTs, one of timm's, a saved model's folder, or a DINOv2, ViT or SigLIP
            of transformers. Those that are not ours run under landmark attention.
        **options: for `LiSABackbone`, such as `attention="softmax"` or `drop_path_rate=0.1`.
    """
    settings, model, statistics = _outline(str(name), options)
    if not _is_vit(model):
        raise InputError(f"{name} is a pyramid, which needs no ViT's neck: use template_own-*.py. {_KINDS}")
    if not settings.keys() & {"pretrained", "init_cfg"}:
        remedy = making_weights(str(name), "name the folder {}")
        raise InputError(f"{name} has no published weights. {remedy}. template_own-*.py needs none")
    levels = model.feature_info
    shape = {"width": levels[0]["num_chs"], "patch": levels[0]["reduction"], "depth": len(levels)}
    return {**shape, **statistics, "backbone": settings}


def _outline(name: str, options: dict[str, Any]) -> tuple[dict[str, Any], Any, dict[str, list[float]]]:
    """The backbone's settings, its model without weights, and its statistics for pixels of 0 to 255."""
    source = resolve(name, registered_first=True)
    preprocessing = source.config["pretrained_cfg"]  # here, as weights cannot be read on the meta device
    settings: dict[str, Any] = {"model_name": name}
    if source.kind != "registered":
        settings["model_name"] = FOLDER_PREFIX * source.repository.is_folder + source.repository.absolute()
    if source.has_weights:
        settings |= {"pretrained": True, "linearize": not source.is_ours}
    elif not source.is_ours:
        raise InputError(f"{name} has no published weights. {_KINDS}")
    settings |= options
    unloaded: dict[str, Any] = settings | {"model_name": source, "pretrained": False}
    with torch.device("meta"):
        model = LiSABackbone(**unloaded).model
    if next(module for module in model.modules() if isinstance(module, nn.Conv2d)).in_channels != 3:
        raise InputError(f"{name} does not take RGB pictures, which the toolboxes give. {_KINDS}")
    found = resolve_data_config(pretrained_cfg=preprocessing)
    statistics = {key: [round(255 * value, 3) for value in found[key]] for key in ("mean", "std")}
    return {"type": "LiSABackbone", **settings}, model, statistics


def _is_vit(model: Any) -> bool:
    return len({level["reduction"] for level in model.feature_info}) == 1
