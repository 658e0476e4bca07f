"""Taking over a softmax Swin, PVT v1 or BiFormer. Its tensors say most of its layout, whoever saved them."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo, resolve_data_config
from timm.models import swin_transformer
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.models.build import pretrained_cfg
from lisa_models.models.lisa_swin import NORM_EPS
from lisa_models.storage.published import translate
from lisa_models.storage.repository import read_checkpoint
from lisa_models.storage.state_dicts import find_state_dict
from lisa_models.storage.transformers_format import (
    Imported,
    head_of,
    mlp_ratio,
    preprocessing_from,
    refuse_features,
    with_our_names,
)

PYRAMID_TYPES = ("swin", "pvt")  # in transformers
# From transformers' names to the authors', which `translate` knows. What ViTs share is renamed before these.
_RENAMES: list[tuple[str, Any]] = [
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"\.attn\.relative_position_bias\.", ".attn."),
    (r"^encoder\.patch_embeddings\.(\d)\.position_embeddings", lambda m: f"pos_embed{int(m[1]) + 1}"),
    (r"^encoder\.patch_embeddings\.\d\.cls_token", "cls_token"),
    (r"^encoder\.patch_embeddings\.(\d)\.", lambda m: f"patch_embed{int(m[1]) + 1}."),
    (r"^encoder\.block\.(\d)\.", lambda m: f"block{int(m[1]) + 1}."),
    (r"^blocks\.", "layers."),
    (r"^encoder\.layer_norm\.", "norm."),
    (r"\.layer_norm(?:_(\d))?\.", r".norm\1."),
    (r"\.projection\.", ".proj."),
    (r"\.sequence_reduction\.", ".sr."),
    (r"\.mlp\.dense(\d)\.", r".mlp.fc\1."),
]


def import_checkpoint(path: Path, say: Callable[[str], None]) -> Imported:
    """A file as the authors published it, which records no options, preprocessing or classes."""
    state = find_state_dict(read_checkpoint(path), True, "", str(path))[0]
    family, options, weights = _read_layout(str(path), state)
    settings = pretrained_cfg("", input_size=(options["in_chans"], *options.get("img_size", (224, 224))))
    names = list(ImageNetInfo().label_descriptions()) if options["num_classes"] == 1000 else None
    say(
        f"{path} holds only tensors, so the published heads and ImageNet's preprocessing"
        f"{' and classes' if names else ''} are assumed."
    )
    return Imported(options, weights, resolve_data_config(pretrained_cfg=settings), names, family=family)


def import_transformers_pyramid(
    name: str, config: dict[str, Any], processor: dict[str, Any], read_weights: Callable[[], Any]
) -> Imported:
    """`read_weights` is called only once the config has passed."""
    is_swin, activation = config["model_type"] == "swin", config.get("hidden_act", "gelu")
    eps = NORM_EPS if is_swin else 1e-6
    stages = len(config.get("depths", range(4)))
    published = {
        "sequence_reduction_ratios": [2**s for s in reversed(range(stages))],
        "strides": config.get("patch_sizes", [4, 2, 2, 2]),
    }
    refuse_features(
        name,
        {
            "code of its own (auto_map), which is never run": config.get("auto_map"),
            "quantised weights": config.get("quantization_config"),
            "an absolute position table": config.get("use_absolute_embeddings"),
            f"the activation {activation!r}": activation not in ("gelu", "gelu_python"),
            f"a layer_norm_eps other than {eps}": config.get("layer_norm_eps", eps) != eps,
            **{
                f"{key} other than {value}": config.get(key, value) != value
                for key, value in published.items()
            },
        },
    )
    state = {
        re.sub(r"^(swin|pvt)\.", "", key).replace(".attention.self.", ".attention."): tensor
        for key, tensor in read_weights().items()
    }
    state = with_our_names(state)
    for pattern, replacement in _RENAMES:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    family, options, weights = _read_layout(name, state)
    if not is_swin:
        options["num_heads"] = config.get("num_attention_heads")
    head = head_of(name, config, options["num_classes"])
    return Imported(options, weights, preprocessing_from(config, processor), family=family, **head)


def timm_swin_options(name: str, model: swin_transformer.SwinTransformer) -> dict[str, Any]:
    """Refuses what our Swin would not compute. `model` needs no weights."""
    blocks: list[Any] = [m for m in model.modules() if isinstance(m, swin_transformer.SwinTransformerBlock)]
    windows, first = {side for block in blocks for side in block.window_size}, blocks[0]
    refuse_features(
        name,
        {
            "windows of several sizes": len(windows) > 1,
            "shifts where one window holds the map (always_partition)": first.always_partition,
            "heads of a width of their own (head_dim)": any(b.attn.proj.in_features != b.dim for b in blocks),
            "another norm than Swin's": not isinstance(first.norm1, nn.LayerNorm)
            or first.norm1.eps != NORM_EPS,
            f"the pool {model.global_pool!r}": model.global_pool not in ("avg", "max", "avgmax", ""),
        },
    )
    return _swin_options(model.state_dict()) | {"global_pool": model.global_pool}


def _read_layout(name: str, state: dict[str, Tensor]) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """The family, its options, and the tensors under our names."""
    is_pvt = any(re.match(r"pos_embed1$|stages\.0\.pos_embed$", key) for key in state)
    weights = translate(state, _SplitProjections() if is_pvt else ())
    if any(key.endswith((".attn.scale", ".attn.dwc.weight")) for key in weights):
        raise InputError(f"{name} has a linear attention already. A teacher has softmax attention.")
    if "layers.0.blocks.0.attn.relative_position_bias_table" in weights:
        family, options = "swin", _swin_options(weights)
    elif is_pvt:
        family, options = "pvt", _pvt_options(weights)
    elif "stages.0.blocks.0.attn.lepe.weight" in weights:
        family, options = "biformer", _biformer_options(weights)
    else:
        raise InputError(
            f"{name} is a file, and holds no Swin, PVT v1 or BiFormer. For a ViT, name the folder that holds "
            "it and its config.json."
        )
    if family != "biformer":  # built with qkv_bias=False
        for key in [key for key in weights if re.search(r"\.attn\.(q|kv|qkv)\.weight$", key)]:
            weights.setdefault(key.removesuffix("weight") + "bias", torch.zeros(len(weights[key])))
    return family, options, weights


class _SplitProjections:
    """Tells `translate` that the model keeps `q` apart from `kv`."""

    def __contains__(self, name: object) -> bool:
        return ".attn.q." in str(name)


def _swin_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
    depths = _depths(weights)
    tables = [weights[f"layers.{s}.blocks.0.attn.relative_position_bias_table"] for s in range(len(depths))]
    return {
        "in_chans": channels,
        "num_classes": len(weights.get("head.fc.weight", ())),
        "patch_size": patch,
        "depths": depths,
        "embed_dim": width,
        "num_heads": [table.shape[1] for table in tables],
        "mlp_ratio": _mlp_ratio(weights, "layers.0"),
        "window_size": (math.isqrt(len(tables[0])) + 1) // 2,
    }


def _pvt_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    _, channels, patch, _ = weights["stages.0.downsample.proj.weight"].shape
    depths = _depths(weights)
    stages = [f"stages.{s}" for s in range(len(depths))]
    return {
        "img_size": [patch * side for side in weights["stages.0.pos_embed"].shape[:2]],
        "in_chans": channels,
        "num_classes": len(weights.get("head.weight", ())),
        "patch_size": patch,
        "depths": depths,
        "embed_dims": [weights[f"{stage}.pos_embed"].shape[2] for stage in stages],
        "mlp_ratios": [_mlp_ratio(weights, stage) for stage in stages],
        "class_token": f"{stages[-1]}.cls_token" in weights,
        "final_norm": "norm.weight" in weights,
    }


def _biformer_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    depths = _depths(weights)
    return {
        "in_chans": weights["stages.0.downsample.0.weight"].shape[1],
        "num_classes": len(weights.get("head.weight", ())),
        "depths": depths,
        "embed_dims": [len(weights[f"stages.{s}.blocks.0.norm1.weight"]) for s in range(len(depths))],
        "mlp_ratio": _mlp_ratio(weights, "stages.0"),
    }


def _depths(weights: dict[str, Tensor]) -> list[int]:
    found = (re.fullmatch(r"\w+\.(\d)\.blocks\.\d+\.norm1\.weight", key) for key in weights)
    stages = [int(match[1]) for match in found if match]
    return [stages.count(stage) for stage in sorted(set(stages))]


def _mlp_ratio(weights: dict[str, Tensor], stage: str) -> float:
    hidden, width = weights[f"{stage}.blocks.0.mlp.fc1.weight"].shape
    return mlp_ratio(width, hidden)
