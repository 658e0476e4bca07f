"""What a config must know of its backbone, from the model's name or folder alone."""

import difflib
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import resolve_data_config
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.models.build import making_weights
from lisa_models.models.lisa_pvt import PyramidVisionTransformer
from lisa_models.storage.folder_config import is_ours, read_model_config
from lisa_models.storage.repository import CONFIG_FILE, FOLDER_PREFIX, repository_of
from lisa_models.storage.transformers_format import import_transformers, read_processor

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
    settings, preprocessing = _locate(name)
    settings |= options
    unloaded: dict[str, Any] = settings | {"pretrained": False}
    with torch.device("meta"):
        model = LiSABackbone(**unloaded).model
    if next(module for module in model.modules() if isinstance(module, nn.Conv2d)).in_channels != 3:
        raise InputError(f"{name} does not take RGB pictures, which the toolboxes give. {_KINDS}")
    found = resolve_data_config(pretrained_cfg=preprocessing or model.pretrained_cfg)
    statistics = {key: [round(255 * value, 3) for value in found[key]] for key in ("mean", "std")}
    return {"type": "LiSABackbone", **settings}, model, statistics


def _is_vit(model: Any) -> bool:
    return len({level["reduction"] for level in model.feature_info}) == 1


def _locate(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's settings, and the preprocessing of a model that is not registered."""
    if ":" not in name and "/" not in name and timm.is_model(name):
        if timm.is_model_pretrained(name):
            return {"model_name": name, "pretrained": True, "linearize": not name.startswith("lisa_")}, {}
        if not name.startswith("lisa_"):
            raise InputError(f"{name} has no published weights. {_KINDS}")
        return {"model_name": name}, {}
    repository = repository_of(name, bare_names=True)
    if not repository.may_hold_files:
        names = [*timm.list_models("lisa_*"), *timm.list_models(pretrained=True)]
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {close[0].rstrip('.')}? " if close else ""
        raise InputError(f"{name!r} is no model, and no folder here. {hint}{_KINDS}")

    config, source = repository.read_json(CONFIG_FILE), repository.absolute()
    if "model_type" in config and "architecture" not in config:
        vit = import_transformers(name, config, read_processor(repository), repository.read_weights)
        layout = {key: value for key, value in vit.options.items() if key != "num_classes"}
        weights = {"type": "Pretrained", "checkpoint": source}
        host = {"model_name": "lisa_vit_base", "attention": "landmark", "init_cfg": weights}
        return host | layout, vit.preprocessing
    config = read_model_config(repository)
    model_name = FOLDER_PREFIX + source if repository.is_folder else source
    settings = {"model_name": model_name, "pretrained": True, "linearize": not is_ours(config)}
    return settings, config["pretrained_cfg"]
