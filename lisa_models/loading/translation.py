"""Another library's ViT, Swin or PVT, rebuilt as one of ours with softmax attention and the same outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.layers import Attention, AttentionPoolLatent, Mlp, PatchEmbed
from timm.models import swin_transformer, vision_transformer
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.build import pretrained_cfg
from lisa_models.models.folder import preprocessing_of
from lisa_models.models.lisa_deit import SIZES, VisionTransformer
from lisa_models.models.lisa_swin import NORM_EPS
from lisa_models.storage.repository import CONFIG_FILE, Repository
from lisa_models.storage.state_dicts import (
    find_state_dict,
    match_projections,
    mlp_ratio,
    read_layout,
    swin_options,
    with_qkv_biases,
)
from lisa_models.storage.stored import Stored, read_stored, read_transformers, trained_on
from lisa_models.storage.transformers_format import OTHER_ROUTES, lacking, read_preprocessing, refuse_features


@dataclass(frozen=True)
class Translation:
    family: str  # as in our models' names
    stored: Stored  # with that family's names and options
    settings: dict[str, Any]  # for `pretrained_cfg`: the preprocessing, the head and any licence
    assumed: str | None = None  # a sentence on what the source did not record

    @cached_property
    def config(self) -> dict[str, Any]:
        """In timm's format."""
        settings: dict[str, Any] = {"license": None} | self.settings
        options = {"img_size": settings["input_size"][1:], "attention": "softmax"} | self.stored.options
        return {
            "architecture": self._nearest_architecture(),
            "model_args": options,
            "pretrained_cfg": settings,
            "label_names": settings.get("label_names"),
        }

    def build(self, say: Callable[[str], None]) -> Backbone:
        """Every tensor must have its place, and no place stays empty."""
        config, name = self.config, self.stored.label
        model: Any = timm.create_model(config["architecture"], device="meta", **config["model_args"])
        wanted = model.state_dict()
        weights = match_projections(self.stored.content, wanted)
        for key, tensor in weights.items():
            is_unknown = key not in wanted or tensor.shape != wanted[key].shape
            refuse_features(name, {f"the tensor {key} of shape {list(tensor.shape)}": is_unknown})
        if missing := [key for key in wanted if key not in weights]:
            raise lacking(name, missing[0])
        copies = {key: tensor.to(wanted[key].dtype, copy=True) for key, tensor in weights.items()}
        model.load_state_dict(copies, assign=True)
        model.pretrained_cfg.update(config["pretrained_cfg"])
        self.stored.pass_record_to(model)
        if self.assumed:
            say(self.assumed)
        return model.eval()

    def _nearest_architecture(self) -> str:
        """The options override its layout, so this only decides what the model is called."""
        if self.family == "vit":
            width = self.stored.options["embed_dim"]
            return "lisa_vit_" + min(SIZES, key=lambda size: abs(SIZES[size]["embed_dim"] - width))
        count = sum(tensor.numel() for tensor in self.stored.content.values())

        def distance(architecture: str) -> int:
            outline = timm.create_model(architecture, attention="softmax", device="meta")
            return abs(count - sum(tensor.numel() for tensor in outline.parameters()))

        return min(timm.list_models(f"lisa_{self.family}_*"), key=distance)


def from_transformers(repository: Repository) -> Translation:
    config = repository.read_json(CONFIG_FILE)
    family, stored = read_transformers(repository, config)
    preprocessing, assumed = read_preprocessing(repository, config)
    return Translation(family, stored, preprocessing | stored.head, assumed)


def from_checkpoint(file: Repository) -> Translation:
    """A pyramid as its authors published it, which records no options, preprocessing or classes."""
    stored = read_stored(file)
    state, _ = find_state_dict(stored.content, use_ema=True, prefix="", label=stored.label)
    family, options, weights = read_layout(stored.label, state)
    defaults = pretrained_cfg("", input_size=(options["in_chans"], *options.get("img_size", (224, 224))))
    names = list(ImageNetInfo().label_descriptions()) if options["num_classes"] == 1000 else None
    return Translation(
        family,
        Stored(stored.label, weights, options, trained_on=stored.trained_on),
        resolve_data_config(pretrained_cfg=defaults) | {"label_names": names},
        f"{file} holds only tensors, so the published heads and ImageNet's preprocessing"
        f"{' and classes' if names else ''} are assumed.",
    )


def from_timm(name: str, model: Any) -> Translation:
    """`model` has passed `check_timm`."""
    settings, weights = model.pretrained_cfg, model.state_dict()
    if isinstance(model, Backbone):
        family = "vit" if isinstance(model, VisionTransformer) else settings["architecture"].split("_")[1]
        options = _own_options(model)
    elif isinstance(model, swin_transformer.SwinTransformer):
        family, options = "swin", swin_options(weights) | {"global_pool": model.global_pool}
        weights = with_qkv_biases(weights)
    else:
        family, options, weights = "vit", _timm_options(model), weights | _absent_biases(model)
    kept = {key: settings.get(key) for key in ("license", "multi_label", "regression")}
    names = settings.get("label_names") or imagenet_names(model)
    kept["label_names"] = list(names) if names and len(names) == model.num_classes else None
    stored = Stored(name, weights, options, trained_on=trained_on(model))
    return Translation(family, stored, preprocessing_of(model, settings) | kept)


def imagenet_names(model: Any) -> list[str] | None:
    """timm's own rule for weights that name no classes."""
    subset = None if isinstance(model, Backbone) else infer_imagenet_subset(model)
    return list(ImageNetInfo(subset).label_descriptions()) if subset else None


def check_timm(name: str, model: Any) -> None:
    """Refuse all but a plain ViT, a Swin, and ours with softmax. `model` needs no weights."""
    if isinstance(model, Backbone):
        if not model.factory.is_softmax:
            raise InputError(
                f"{name} has {model.factory.name} attention already. A teacher has softmax attention."
            )
    elif type(model) is swin_transformer.SwinTransformer:
        refuse_features(name, _swin_features(model))
    elif type(model) is vision_transformer.VisionTransformer:
        refuse_features(name, _vit_features(model))
    else:
        features: dict[str, object] = {
            "rotary positions": getattr(model, "rope", None) is not None,
            "a second classifier, for distillation": hasattr(model, "head_dist"),
        }
        refuse_features(name, features)
        raise InputError(
            f"{name} is a {type(model).__name__}, not a plain ViT or Swin. "
            f"Choose one such as vit_small_patch16_224 or swin_tiny_patch4_window7_224. {OTHER_ROUTES}"
        )


def _vit_features(model: Any) -> dict[str, object]:
    """What our ViT would not compute, and whether `model` has it."""
    block, stem = model.blocks[0], model.patch_embed
    is_plain = type(block) is vision_transformer.Block and type(block.attn) is Attention
    if not is_plain:
        return {f"blocks of the kind {type(block).__name__}, or another attention": True}
    norms = [getattr(block.attn, "norm", None), getattr(block.mlp, "norm", None)]
    has_plain_mlp, pool = type(block.mlp) is Mlp, model.attn_pool
    return {
        "a stem other than one convolution": type(stem) is not PatchEmbed or _is_on(stem.norm),
        "no position table": model.pos_embed is None,
        "a norm before the first block": _is_on(model.norm_pre),
        "no final norm": not _is_on(model.norm) and not _is_on(model.fc_norm),
        "attention pooling other than SigLIP's": pool is not None and type(pool) is not AttentionPoolLatent,
        "pooling over its prefix tokens": model.pool_include_prefix,
        "normalised queries and keys": _is_on(block.attn.q_norm),
        "a norm inside its attention or MLP": any(map(_is_on, norms)),
        f"{type(block.norm1).__name__} for LayerNorm": not isinstance(block.norm1, nn.LayerNorm),
        "a gated MLP (SwiGLU)": not has_plain_mlp,
        "an activation other than GELU": has_plain_mlp and not _activation(block.mlp.act),
    }


def _swin_features(model: Any) -> dict[str, object]:
    """What our Swin would not compute, and whether `model` has it."""
    blocks = [block for stage in model.layers for block in stage.blocks]
    windows, norm = {side for block in blocks for side in block.window_size}, blocks[0].norm1
    return {
        "windows of several sizes": len(windows) > 1,
        "shifts where one window holds the map (always_partition)": blocks[0].always_partition,
        "heads of a width of their own (head_dim)": any(b.attn.proj.in_features != b.dim for b in blocks),
        "another norm than Swin's": not isinstance(norm, nn.LayerNorm) or norm.eps != NORM_EPS,
        f"the pool {model.global_pool!r}": model.global_pool not in ("avg", "max", "avgmax", ""),
    }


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
        "mlp_ratio": mlp_ratio(model.state_dict()),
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


def _is_on(module: nn.Module | None) -> bool:
    return module is not None and not isinstance(module, nn.Identity)


def _activation(module: nn.Module) -> str | None:
    """Our name for it, if we have it."""
    kind = type(module).__name__
    if kind == "GELUTanh" or (kind == "GELU" and getattr(module, "approximate", None) == "tanh"):
        return "gelu_tanh"
    return "gelu" if kind == "GELU" else None
