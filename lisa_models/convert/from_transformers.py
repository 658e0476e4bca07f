"""Reading a ViT in transformers' format. Only JSON and tensors are read, so none of its code can run."""

import re
from collections.abc import Callable
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from torch import Tensor

from lisa_models.convert.imported import ImportedViT, refuse_features
from lisa_models.errors import InputError

MODEL_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")

_RENAMES = [
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^embeddings\.(register_tokens|distillation_token)$", "reg_token"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1$", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
]
# For pretraining only. No classifier of these types reads the pooler.
_UNUSED = ("embeddings.mask_token", "pooler.", "decoder.")
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's numbering


def import_transformers(
    name: str,
    config: dict[str, Any],
    processor: dict[str, Any],
    read_weights: Callable[[], dict[str, Tensor]],
) -> ImportedViT:
    """`read_weights` is called only once the config has passed, since it may download gigabytes."""
    kind = config.get("model_type")
    refuse_features(
        name,
        {
            "rotary positions": any("rope" in key or "rotary" in key for key in config),
            "code of its own (auto_map), which is never run": config.get("auto_map"),
        },
    )
    if kind not in MODEL_TYPES:
        raise InputError(
            f"{name} is a {kind!r} model, not a plain ViT. From transformers, these types convert: "
            f"{', '.join(MODEL_TYPES)}."
        )
    activation = config.get("hidden_act", "gelu")
    refuse_features(
        name,
        {
            "a SwiGLU MLP": config.get("use_swiglu_ffn"),
            f"the activation {activation!r}": activation != "gelu",
            "a second classifier, for distillation": "WithTeacher" in str(config.get("architectures")),
        },
    )
    weights = _renamed(read_weights(), kind)
    options = _options(config, weights)
    if kind == "dinov2_with_registers":  # its class token has a position and its registers have none
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
        options |= {"no_embed_class": True, "pos_embed_resize": "bicubic_antialias"}
    labels = config.get("id2label") or {}
    names = [str(labels.get(str(index), f"LABEL_{index}")) for index in range(options["num_classes"])]
    return ImportedViT(options, weights, _preprocessing(config, processor), names or None)


def _renamed(state: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in state.items():
        name = name.removeprefix(f"{kind}.")
        if not name.startswith(_UNUSED) and tensor.numel():
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor.float()
    for name in [name for name in weights if re.search(r"\.attn\.query\.", name)]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _options(config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    width, channels, patch, patch_width = weights["patch_embed.proj.weight"].shape
    is_dino = config["model_type"].startswith("dinov2")
    has_head = "head.weight" in weights
    height, image_width = to_2tuple(config["image_size"])
    return {
        "in_chans": channels,
        "patch_size": patch,
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": len(weights["blocks.0.mlp.fc1.weight"]) / width,
        "init_values": 1.0 if is_dino else None,
        "reg_tokens": weights["reg_token"].shape[1] if "reg_token" in weights else 0,
        "norm_eps": config.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
        "pos_embed_grid": (height // patch, image_width // patch_width),
        "pos_embed_resize": "bicubic",
        "num_classes": len(weights["head.weight"]) if has_head else 0,
        "global_pool": "token_avg" if is_dino and has_head else "token",
    }


def _preprocessing(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """timm's data settings. What the processor leaves out is as in each type's published models."""
    is_dino = config["model_type"].startswith("dinov2")
    is_vit = config["model_type"] == "vit"
    mean, std = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD) if is_dino else (0.5, 0.5)
    mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # timm always scales pixels to [0, 1], so any other scale goes into the statistics.
    gain = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    channels = config.get("num_channels", 3)

    size = processor.get("size", config["image_size"])
    keeps_aspect = "shortest_edge" in size if isinstance(size, dict) else is_dino
    resized = _sides(size)
    crops = processor.get("do_center_crop", not is_vit) and processor.get("crop_size")
    cropped = _sides(processor["crop_size"]) if crops else resized
    return {
        "input_size": (channels, *cropped),
        "interpolation": _INTERPOLATIONS[processor.get("resample", 2 if is_vit else 3)],
        "mean": (torch.tensor(mean, dtype=torch.float64) / gain).expand(channels).tolist(),
        "std": (torch.tensor(std, dtype=torch.float64) / gain).expand(channels).tolist(),
        "crop_pct": min(1.0, cropped[0] / resized[0]),
        "crop_mode": "center" if keeps_aspect else "squash",
    }


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return to_2tuple(size)
