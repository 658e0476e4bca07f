"""Taking over one of timm's ViTs or Swins, or one of ours that has softmax attention."""

from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.layers import Attention, AttentionPoolLatent, Mlp, PatchEmbed
from timm.models import swin_transformer, vision_transformer
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.loading.pyramids import timm_swin_options
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import preprocessing_of
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.storage.stored import trained_on
from lisa_models.storage.transformers_format import OTHER_ROUTES, Imported, mlp_ratio, refuse_features


def check_timm(name: str, model: Any) -> None:
    """Refuse all but a plain ViT, a Swin, and ours with softmax. `model` needs no weights."""
    if isinstance(model, Backbone):
        if (attention := model.resolved_options()["attention"]) != "softmax":
            raise InputError(f"{name} has {attention} attention already. A teacher has softmax attention.")
        return
    if type(model) is swin_transformer.SwinTransformer:
        timm_swin_options(name, model)
        return
    refuse_features(
        name,
        {
            "rotary positions": getattr(model, "rope", None) is not None,
            "a second classifier, for distillation": hasattr(model, "head_dist"),
        },
    )
    if type(model) is not vision_transformer.VisionTransformer:
        raise InputError(
            f"{name} is a {type(model).__name__}, not a plain ViT or Swin. "
            f"Choose one such as vit_small_patch16_224 or swin_tiny_patch4_window7_224. {OTHER_ROUTES}"
        )
    block: Any = model.blocks[0]
    is_plain = type(block) is vision_transformer.Block and type(block.attn) is Attention
    refuse_features(name, {f"blocks of the kind {type(block).__name__}, or another attention": not is_plain})
    norms = [getattr(block.attn, "norm", None), getattr(block.mlp, "norm", None)]
    has_plain_mlp = type(block.mlp) is Mlp
    refuse_features(
        name,
        {
            "a stem other than one convolution": type(model.patch_embed) is not PatchEmbed
            or _is_on(model.patch_embed.norm),
            "no position table": model.pos_embed is None,
            "a norm before the first block": _is_on(model.norm_pre),
            "no final norm": not _is_on(model.norm) and not _is_on(model.fc_norm),
            "attention pooling other than SigLIP's": type(model.attn_pool)
            not in (AttentionPoolLatent, type(None)),
            "pooling over its prefix tokens": getattr(model, "pool_include_prefix", False),
            "normalised queries and keys": _is_on(block.attn.q_norm),
            "a norm inside its attention or MLP": any(map(_is_on, norms)),
            f"{type(block.norm1).__name__} for LayerNorm": not isinstance(block.norm1, nn.LayerNorm),
            "a gated MLP (SwiGLU)": not has_plain_mlp,
            "an activation other than GELU": has_plain_mlp and not _activation(block.mlp.act),
        },
    )


def import_timm(name: str, model: Any) -> Imported:
    settings, weights = model.pretrained_cfg, model.state_dict()
    if isinstance(model, Backbone):
        family = "vit" if isinstance(model, VisionTransformer) else settings["architecture"].split("_")[1]
        options = _own_options(model)
    elif isinstance(model, swin_transformer.SwinTransformer):
        family, options = "swin", timm_swin_options(name, model)
        weights |= {key: bias for key, bias in _absent_biases(model).items() if ".qkv." in key}
    else:
        family, options, weights = "vit", _timm_options(model), weights | _absent_biases(model)
    return Imported(
        options,
        weights,
        preprocessing_of(model, settings),
        _class_names(model),
        settings.get("license"),
        bool(settings.get("multi_label")),
        bool(settings.get("regression")),
        family=family,
        trained_on=trained_on(model),
    )


def _own_options(model: Backbone) -> dict[str, Any]:
    options = model.resolved_options() | {"drop_rate": 0.0, "drop_path_rate": 0.0}
    del options["attention"]
    if isinstance(model, VisionTransformer):
        del options["img_size"]
        options["pos_embed_grid"] = model.table_grid
    return options


def _timm_options(model: Any) -> dict[str, Any]:
    block = model.blocks[0]
    return {
        "in_chans": model.patch_embed.proj.in_channels,
        "patch_size": model.patch_embed.patch_size[0],
        "embed_dim": model.embed_dim,
        "depth": len(model.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": mlp_ratio(model.embed_dim, block.mlp.fc1.out_features),
        "act_layer": _activation(block.mlp.act),
        "dynamic_img_pad": model.patch_embed.dynamic_img_pad,
        "init_values": 1.0 if _is_on(block.ls1) else None,
        "class_token": model.has_class_token,
        "reg_tokens": model.num_reg_tokens,
        "no_embed_class": model.no_embed_class,
        "fc_norm": _is_on(model.fc_norm),
        "norm_eps": block.norm1.eps,
        "pos_embed_grid": tuple(model.patch_embed.grid_size),
        "pos_embed_resize": "bicubic_antialias",
        "num_classes": model.num_classes,
        "global_pool": model.global_pool,
    }


def _absent_biases(model: nn.Module) -> dict[str, Tensor]:
    """Our layers all have a bias, which is zero where the teacher was built without one."""
    return {
        f"{name}.bias": torch.zeros(len(layer.weight))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is None
    }


def _class_names(model: Any) -> list[str] | None:
    settings = model.pretrained_cfg
    if names := settings.get("label_names"):
        return list(names) if len(names) == model.num_classes else None
    # timm's own rule for weights that name no classes
    if not isinstance(model, Backbone) and (subset := infer_imagenet_subset(model)):
        return list(ImageNetInfo(subset).label_descriptions())
    return None


def _is_on(module: nn.Module | None) -> bool:
    return module is not None and not isinstance(module, nn.Identity)


def _activation(module: nn.Module) -> str | None:
    """Our name for it, if we have it."""
    kind = type(module).__name__
    if kind == "GELUTanh" or (kind == "GELU" and getattr(module, "approximate", None) == "tanh"):
        return "gelu_tanh"
    return "gelu" if kind == "GELU" else None
