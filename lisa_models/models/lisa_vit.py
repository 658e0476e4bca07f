"""Published ViTs under landmark attention. `pretrained=True` loads each publisher's own weights."""

from typing import Any

from lisa_models.models.build import pretrained_cfg, register_variant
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


def _register(
    name: str, repository: str, variant: dict[str, Any], num_classes: int = 0, **preprocessing: Any
) -> None:
    settings = pretrained_cfg(
        "patch_embed.proj",
        hf_hub_id=repository,
        origin_url=f"https://huggingface.co/{repository}",
        license="apache-2.0",
        num_classes=num_classes,
        **preprocessing,
    )
    register_variant(__name__, VisionTransformer, name, settings, **SIZES[name.split("_")[2]], **variant)


for size in ("small", "base", "large"):
    _register(f"lisa_vit_{size}_patch14_dinov2", f"facebook/dinov2-{size}", _DINOV2)
    _register(f"lisa_vit_{size}_patch14_reg4_dinov2", f"facebook/dinov2-with-registers-{size}", _REGISTERS)
_register(
    "lisa_vit_base_patch16_224",
    "google/vit-base-patch16-224",
    _VIT,
    1000,
    interpolation="bilinear",
    **_SQUASHED,
)
_register("lisa_vit_base_patch16_siglip", "google/siglip-base-patch16-224", _SIGLIP, **_SQUASHED)
