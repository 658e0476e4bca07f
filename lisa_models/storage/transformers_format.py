"""Reading a model in transformers' format. Only JSON and tensors are read, so none of its code can run."""

import math
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.storage.folder_config import PROBLEM_TYPES, names_by_index
from lisa_models.storage.repository import Repository
from lisa_models.storage.state_dicts import (
    PYRAMID_RENAMES,
    Layout,
    mlp_ratio,
    read_layout,
    renamed,
    with_our_names,
    with_qkv_biases,
)

MODEL_TYPES = ("vit", "vit_mae", "deit", "dinov2", "dinov2_with_registers", "siglip", "siglip_vision_model")

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's numbering
OTHER_ROUTES = "`lisa features`, `lisa compare NAME landmark` and linearize(model) take more kinds of ViT."


class UnlikeOurViT(InputError):
    """The model may be sound, but only its own library can run it."""


def refuse_features(name: str, features: dict[str, object]) -> None:
    """Raise if the model has any of these features, each given under its name."""
    if found := [feature for feature, is_present in features.items() if is_present]:
        raise UnlikeOurViT(
            f"{name} uses {' and '.join(found)}, which our models cannot take over. "
            "Choose a plain ViT or Swin, such as facebook/dinov2-small or swin_tiny_patch4_window7_224. "
            + OTHER_ROUTES
        )


def is_transformers(config: dict[str, Any]) -> bool:
    """transformers' wrapper for timm writes both keys, and is read as timm's."""
    return "model_type" in config and "architecture" not in config


def lacking(name: object, part: str) -> InputError:
    return InputError(f"the weights of {name} lack {part}. Restore them, or download them again.")


def read_network(repository: Repository, config: dict[str, Any]) -> Layout:
    """The weights are read only once the config has passed, since they may be gigabytes to download."""
    features = {
        "code of its own (auto_map), which is never run": config.get("auto_map"),
        "quantised weights": config.get("quantization_config"),
        "rotary positions": any("rope" in key or "rotary" in key for key in _vision_config(config)),
    }
    refuse_features(str(repository), features)
    read = _read_pyramid if config["model_type"] in ("swin", "pvt") else _read_vit
    try:
        return read(repository, config)
    except KeyError as error:
        raise lacking(repository, error.args[0]) from None


def _read_vit(repository: Repository, config: dict[str, Any]) -> Layout:
    if config["model_type"] not in MODEL_TYPES:
        raise UnlikeOurViT(
            f"{repository} is a {config['model_type']!r} model, not a plain ViT. From transformers, these "
            f"types convert: {', '.join(MODEL_TYPES)}, swin and pvt. {OTHER_ROUTES}"
        )
    vision = _vision_config(config)
    activation = vision.get("hidden_act", "gelu")
    features = {
        "a SwiGLU MLP": vision.get("use_swiglu_ffn"),
        f"the activation {activation!r}": activation not in _ACTIVATIONS,
        "a second classifier, for distillation": "WithTeacher" in str(config.get("architectures")),
    }
    refuse_features(str(repository), features)
    weights = with_our_names(repository.read_weights())
    if "head.weight" in weights:  # SigLIP's classifier averages the patches, and keeps a pool that it skips
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith("attn_pool.")}
    if not vision.get("qkv_bias", True):
        weights = with_qkv_biases(weights)
    return "vit", _vit_options(vision, weights), weights


def _read_pyramid(repository: Repository, config: dict[str, Any]) -> Layout:
    name = str(repository)
    is_swin, activation = config["model_type"] == "swin", config.get("hidden_act", "gelu")
    stages = len(config.get("depths", range(4)))
    published = {
        "layer_norm_eps": 1e-5 if is_swin else 1e-6,
        "sequence_reduction_ratios": [2**s for s in reversed(range(stages))],
        "strides": config.get("patch_sizes", [4, 2, 2, 2]),
    }
    features = {
        "an absolute position table": config.get("use_absolute_embeddings"),
        f"the activation {activation!r}": _ACTIVATIONS.get(activation) != "gelu",
        **{f"{key} other than {value}": config.get(key, value) != value for key, value in published.items()},
    }
    refuse_features(name, features)
    state = renamed(with_our_names(repository.read_weights()), PYRAMID_RENAMES)
    family, options, weights = read_layout(name, state)
    if not is_swin:
        options["num_heads"] = config.get("num_attention_heads")
    return family, options, weights


def head_of(name: str, config: dict[str, Any], count: int) -> dict[str, Any]:
    """The `pretrained_cfg` settings of a head with `count` outputs."""
    if not count:
        if "Classification" in str(config.get("architectures")) and config.get("id2label") != {}:
            raise lacking(name, "the classifier")
        return {}
    labels = config.get("id2label") or {index: f"LABEL_{index}" for index in range(count)}
    if len(labels) != count:
        raise InputError(
            f"the config of {name} names {len(labels)} classes, and its weights have {count}. "
            "Restore both from the same model."
        )
    names = names_by_index(labels, count, f"the config of {name}")
    return {"label_names": names} | {
        kind: config.get("problem_type") == value for kind, value in PROBLEM_TYPES.items()
    }


def read_preprocessing(repository: Repository, config: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """timm's data settings, and a sentence on what was assumed if the model has no image processor."""
    nested = repository.read_json("processor_config.json").get("image_processor")  # from transformers 5
    processor = nested or repository.read_json("preprocessor_config.json")
    preprocessing = _preprocessing(_vision_config(config), _without_nulls(processor))
    mean, std = ([round(value, 3) for value in preprocessing[key]] for key in ("mean", "std"))
    assumed = (
        f"{repository} has no preprocessor_config.json, so mean {mean} and std {std} are assumed. "
        "If they are wrong, save its image processor beside it."
    )
    return preprocessing, None if processor else assumed


def _preprocessing(vision: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """What the processor leaves out is as in each type's published models."""
    is_dino, is_vit = vision["model_type"].startswith("dinov2"), vision["model_type"] == "vit"
    uses_imagenets = is_dino or vision["model_type"] in ("vit_mae", "swin", "pvt")
    mean = processor.get("image_mean", IMAGENET_DEFAULT_MEAN if uses_imagenets else 0.5)
    std = processor.get("image_std", IMAGENET_DEFAULT_STD if uses_imagenets else 0.5)
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # timm always scales pixels to [0, 1], so any other scale goes into the statistics.
    gain = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    channels = vision.get("num_channels", 3)

    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    size = processor.get("size") if processor.get("do_resize", True) else None
    size = _without_nulls(size) if isinstance(size, dict) else size or vision.get("image_size", 224)
    # A bare number is the short side for some processors, and both sides for the others.
    reads_short_side = kind.startswith(("Bit", "CLIP")) if kind else is_dino
    keeps_aspect = "shortest_edge" in size if isinstance(size, dict) else reads_short_side
    resized = _sides(size)
    crops = processor.get("do_center_crop", not (kind.startswith("ViT") if kind else is_vit))
    cropped = _sides(processor["crop_size"]) if crops and processor.get("crop_size") else resized
    share = min(1.0, cropped[0] / resized[0])
    if cropped[0] / share < resized[0]:  # timm rounds down
        share = math.nextafter(share, 0)
    is_bilinear = kind.startswith("ViT") if kind else vision["model_type"].startswith("vit")
    return {
        "input_size": (channels, *cropped),
        "interpolation": _INTERPOLATIONS[processor.get("resample", 2 if is_bilinear else 3)],
        "mean": (torch.tensor(mean, dtype=torch.float64) / gain).expand(channels).tolist(),
        "std": (torch.tensor(std, dtype=torch.float64) / gain).expand(channels).tolist(),
        "crop_pct": share,
        "crop_mode": "center" if keeps_aspect else "squash",
    }


def _vision_config(config: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": config.get("model_type")} | (config.get("vision_config") or config)


def _vit_options(vision: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """transformers leaves out of a config what is at its default."""
    width, channels, patch, patch_width = weights["patch_embed.proj.weight"].shape
    is_dino, is_siglip = (vision["model_type"].startswith(kind) for kind in ("dinov2", "siglip"))
    has_registers, has_head = vision["model_type"] == "dinov2_with_registers", "head.weight" in weights
    height, image_width = to_2tuple(vision.get("image_size", 224))
    pool = "token_avg" if is_dino and has_head else "token"
    if is_siglip:
        pool = "map" if vision.get("vision_use_head", True) and not has_head else "avg"
    return {
        "in_chans": channels,
        "patch_size": patch,
        "embed_dim": width,
        "depth": vision.get("num_hidden_layers", 12),
        "num_heads": vision.get("num_attention_heads", 12),
        "mlp_ratio": mlp_ratio(weights),
        "act_layer": _ACTIVATIONS[vision.get("hidden_act", "gelu_pytorch_tanh" if is_siglip else "gelu")],
        "init_values": 1.0 if is_dino else None,
        "class_token": not is_siglip,
        "reg_tokens": weights["reg_token"].shape[1] if "reg_token" in weights else 0,
        "no_embed_class": has_registers,
        "fc_norm": False,
        "norm_eps": vision.get("layer_norm_eps", 1e-6 if is_dino or is_siglip else 1e-12),
        "pos_embed_grid": (height // patch, image_width // patch_width),
        "pos_embed_resize": "bicubic_antialias" if has_registers else "bicubic",
        "num_classes": len(weights["head.weight"]) if has_head else 0,
        "global_pool": pool,
    }


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return to_2tuple(size)
