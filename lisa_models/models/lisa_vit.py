"""Published ViTs under landmark attention. `pretrained=True` loads each publisher's own weights."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from lisa_models.models.build import build, pretrained_cfg
from lisa_models.models.lisa_deit import SIZES, VisionTransformer

# The position table keeps its published grid, and a final norm stays ahead of any other pooling.
_SHARED = {"attention": "landmark", "fc_norm": False, "pos_embed_resize": "bicubic"}
_DINOV2 = _SHARED | {"patch_size": 14, "init_values": 1.0, "pos_embed_grid": 37}
_REGISTERS = _DINOV2 | {"reg_tokens": 4, "no_embed_class": True, "pos_embed_resize": "bicubic_antialias"}
_VIT = _SHARED | {"norm_eps": 1e-12, "pos_embed_grid": 14}
_SIGLIP = _SHARED | {
    "class_token": False,
    "global_pool": "map",
    "act_layer": "gelu_tanh",
    "pos_embed_grid": 14,
}
_SQUASHED: dict[str, Any] = {
    "mean": (0.5, 0.5, 0.5),
    "std": (0.5, 0.5, 0.5),
    "crop_pct": 1.0,
    "crop_mode": "squash",
}


def _published(repository: str, num_classes: int = 0, **preprocessing: Any) -> dict[str, Any]:
    return pretrained_cfg(
        "patch_embed.proj",
        hf_hub_id=repository,
        origin_url=f"https://huggingface.co/{repository}",
        license="apache-2.0",
        num_classes=num_classes,
        **preprocessing,
    )


default_cfgs = generate_default_cfgs(
    {
        **{
            f"lisa_vit_{size}_patch14_{ours}dinov2": _published(f"facebook/dinov2-{theirs}{size}")
            for size in ("small", "base", "large")
            for ours, theirs in (("", ""), ("reg4_", "with-registers-"))
        },
        "lisa_vit_base_patch16_224": _published(
            "google/vit-base-patch16-224", 1000, interpolation="bilinear", **_SQUASHED
        ),
        "lisa_vit_base_patch16_siglip": _published("google/siglip-base-patch16-224", **_SQUASHED),
    }
)


def _build(name: str, pretrained: bool, kwargs: dict[str, Any], variant: dict[str, Any]) -> nn.Module:
    return build(VisionTransformer, name, pretrained, kwargs, **SIZES[name.split("_")[2]], **variant)


@register_model
def lisa_vit_small_patch14_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_small_patch14_dinov2", pretrained, kwargs, _DINOV2)


@register_model
def lisa_vit_base_patch14_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_base_patch14_dinov2", pretrained, kwargs, _DINOV2)


@register_model
def lisa_vit_large_patch14_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_large_patch14_dinov2", pretrained, kwargs, _DINOV2)


@register_model
def lisa_vit_small_patch14_reg4_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_small_patch14_reg4_dinov2", pretrained, kwargs, _REGISTERS)


@register_model
def lisa_vit_base_patch14_reg4_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_base_patch14_reg4_dinov2", pretrained, kwargs, _REGISTERS)


@register_model
def lisa_vit_large_patch14_reg4_dinov2(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_large_patch14_reg4_dinov2", pretrained, kwargs, _REGISTERS)


@register_model
def lisa_vit_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_base_patch16_224", pretrained, kwargs, _VIT)


@register_model
def lisa_vit_base_patch16_siglip(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _build("lisa_vit_base_patch16_siglip", pretrained, kwargs, _SIGLIP)
