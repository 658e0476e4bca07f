"""Reading a ViT in transformers' format. Only JSON and tensors are read, so none of its code can run."""

import math
import re
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.storage.folder_config import PROBLEM_TYPES, names_by_index
from lisa_models.storage.repository import Repository

MODEL_TYPES = ("vit", "vit_mae", "deit", "dinov2", "dinov2_with_registers", "siglip", "siglip_vision_model")

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}
# For pretraining or for text. No classifier of these types reads the pooler.
_UNUSED = ("embeddings.mask_token", "embeddings.position_ids", "pooler.", "decoder.", "text_model.", "logit_")
_BASE_MODEL = r"^(vit|deit|dinov2|dinov2_with_registers|vision_model)\."
# Both the names that are published, and those that transformers 5 gives its modules.
_RENAMES = [
    (r"^embeddings\.patch_embedding(s\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.position_embedding(s|\.weight)$", "pos_embed"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^embeddings\.(register_tokens|distillation_token)$", "reg_token"),
    (r"^head\.probe$", "attn_pool.latent"),
    (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
    (r"^head\.attention\.out_proj\.", "attn_pool.proj."),
    (r"^head\.layernorm\.", "attn_pool.norm."),
    (r"^head\.", "attn_pool."),
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"\.(attention\.attention|attention|self_attn)\.", ".attn."),
    (r"\.attn\.(output\.dense|o_proj|out_proj)\.", ".attn.proj."),
    (r"\.attn\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1$", r".ls\1.gamma"),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^classifier\.", "head."),
]
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's numbering


# The family, as in our models' names; the options of its class; and the tensors under our names.
Layout = tuple[str, dict[str, Any], dict[str, Tensor]]
OTHER_ROUTES = "`lisa features`, `lisa compare NAME landmark` and linearize(model) take more kinds of ViT."


class UnlikeOurViT(InputError):
    """The model may be sound, but only its own library can run it."""


def mlp_ratio(width: int, hidden: int) -> float:
    """The ratio that gives `hidden`, although a block rounds its product down."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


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


def read_vit(repository: Repository, config: dict[str, Any]) -> Layout:
    """The weights are read only once the config has passed, since they may be gigabytes to download."""
    vision = _vision_config(config)
    _refuse_other_networks(str(repository), config, vision)
    weights = with_our_names(repository.read_weights())
    if "head.weight" in weights:  # SigLIP's classifier averages the patches, and keeps a pool that it skips
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith("attn_pool.")}
    options = _options(vision, weights)
    if not vision.get("qkv_bias", True):
        zeros = torch.zeros(3 * options["embed_dim"])
        weights |= {f"blocks.{index}.attn.qkv.bias": zeros for index in range(options["depth"])}
    return "vit", options, weights


def head_of(name: str, config: dict[str, Any], count: int) -> dict[str, Any]:
    """The `pretrained_cfg` settings of a head with `count` outputs."""
    if not count:
        if "Classification" in str(config.get("architectures")) and config.get("id2label") != {}:
            raise InputError(
                f"the weights of {name} lack the classifier. Restore them, or download them again."
            )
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


def with_our_names(state: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in state.items():
        name = re.sub(_BASE_MODEL, "", name)
        if not name.startswith(_UNUSED) and tensor.numel():
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor.float()
    for name in list(weights):
        if ".attn.q." in name:
            parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
            if all(part in weights for part in parts):
                weights[name.replace(".q.", ".qkv.")] = torch.cat([weights.pop(part) for part in parts])
        elif name.startswith("attn_pool.qkv."):
            q, *kv = weights.pop(name).chunk(3)
            weights |= {name.replace("qkv", "q"): q, name.replace("qkv", "kv"): torch.cat(kv)}
    if "pos_embed" in weights and weights["pos_embed"].ndim == 2:
        weights["pos_embed"] = weights["pos_embed"][None]
    # DINOv2's class token has a position and its registers have none, so the token takes its position in.
    if any(name.endswith("register_tokens") for name in state) and {"cls_token", "pos_embed"} <= set(weights):
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def read_processor(repository: Repository) -> dict[str, Any]:
    """The image processor's settings, which transformers 5 may save inside those of a whole processor."""
    nested = repository.read_json("processor_config.json").get("image_processor")
    return nested or repository.read_json("preprocessor_config.json")


def preprocessing_from(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """timm's data settings. What the processor leaves out is as in each type's published models."""
    vision, processor = _vision_config(config), _without_nulls(processor)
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
    is_bilinear = kind.startswith("ViT") if kind else vision["model_type"].startswith("vit")
    return {
        "input_size": (channels, *cropped),
        "interpolation": _INTERPOLATIONS[processor.get("resample", 2 if is_bilinear else 3)],
        "mean": (torch.tensor(mean, dtype=torch.float64) / gain).expand(channels).tolist(),
        "std": (torch.tensor(std, dtype=torch.float64) / gain).expand(channels).tolist(),
        "crop_pct": math.nextafter(share, 0)
        if cropped[0] / share < resized[0]
        else share,  # timm rounds down
        "crop_mode": "center" if keeps_aspect else "squash",
    }


def _vision_config(config: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": config.get("model_type")} | (config.get("vision_config") or config)


def _refuse_other_networks(name: str, config: dict[str, Any], vision: dict[str, Any]) -> None:
    refuse_features(name, {"rotary positions": any("rope" in key or "rotary" in key for key in vision)})
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise UnlikeOurViT(
            f"{name} is a {kind!r} model, not a plain ViT. From transformers, these types convert: "
            f"{', '.join(MODEL_TYPES)}, swin and pvt. {OTHER_ROUTES}"
        )
    activation = vision.get("hidden_act", "gelu")
    refuse_features(
        name,
        {
            "a SwiGLU MLP": vision.get("use_swiglu_ffn"),
            f"the activation {activation!r}": activation not in _ACTIVATIONS,
            "a second classifier, for distillation": "WithTeacher" in str(config.get("architectures")),
        },
    )


def _options(vision: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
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
        "mlp_ratio": mlp_ratio(width, len(weights["blocks.0.mlp.fc1.weight"])),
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
