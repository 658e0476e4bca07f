"""What a config must know of a pretrained ViT, from its name alone."""

import difflib
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import resolve_data_config

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.models.folder_config import is_ours, read_model_config
from lisa_models.models.repository import CONFIG_FILE, FOLDER_PREFIX, repository_of
from lisa_models.models.transformers_format import import_transformers, read_processor

_KINDS = "Name a ViT such as lisa_vit_small_patch14_dinov2, one of timm's, a Hugging Face model or a folder"


def describe_vit(name: str | Path, **options: Any) -> dict[str, Any]:
    """A ViT's `width`, `patch`, `depth`, pixel `mean` and `std`, and the `backbone` settings that load it.

    Args:
        name: one of our pretrained ViTs, one of timm's, a saved model's folder, or a DINOv2, ViT or SigLIP
            of transformers. Those that are not ours run under landmark attention.
        **options: for `LiSABackbone`, such as `attention="softmax"` or `drop_path_rate=0.1`.
    """
    settings, preprocessing = _locate(str(name))
    backbone = {"type": "LiSABackbone", **settings, **options}
    unloaded: dict[str, Any] = settings | options | {"pretrained": False}
    with torch.device("meta"):
        outline = LiSABackbone(**unloaded)
    levels = outline.model.feature_info
    if len({level["reduction"] for level in levels}) > 1:
        raise InputError(f"{name} is a pyramid, which needs no ViT's neck: use template_own-*.py. {_KINDS}")
    if outline.model.patch_embed.proj.in_channels != 3:
        raise InputError(f"{name} does not take RGB pictures, which the toolboxes give. {_KINDS}")
    statistics = resolve_data_config(pretrained_cfg=preprocessing or outline.model.pretrained_cfg)
    return {
        "width": levels[0]["num_chs"],
        "patch": levels[0]["reduction"],
        "depth": len(levels),
        **{key: [round(255 * value, 3) for value in statistics[key]] for key in ("mean", "std")},
        "backbone": backbone,
    }


def _locate(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's settings, and the preprocessing of a model that is not registered."""
    if ":" not in name and "/" not in name and timm.is_model(name):
        if not timm.is_model_pretrained(name):
            raise InputError(f"{name} has no published weights. {_KINDS}")
        return {"model_name": name, "pretrained": True, "linearize": not name.startswith("lisa_")}, {}
    repository = repository_of(name, bare_names=True)
    if not repository.may_hold_files:
        close = difflib.get_close_matches(name, timm.list_models(pretrained=True), n=1)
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
