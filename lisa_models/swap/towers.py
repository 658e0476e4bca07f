"""Finding the plain ViTs inside a model.

Only families whose order of tokens is known are taken: prefix tokens, then the patches row by row. Another
order would give wrong windows and no error, so no model is taken on the strength of its looks.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from timm.layers import HybridEmbed, PatchEmbed
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.swap import in_transformers
from lisa_models.swap.grid import GridTracker

# transformers' families, by the class of a tower's `embeddings`, with the path from there to the convolution.
_PATCHES = {
    **dict.fromkeys(
        ("ViT", "DeiT", "ViTMAE", "ViTMSN", "IJepa", "Dinov2", "Dinov2WithRegisters", "DPTViT"),
        "patch_embeddings.projection",
    ),
    "DINOv3ViT": "patch_embeddings",
    **dict.fromkeys(("CLIPVision", "SiglipVision", "OwlViTVision", "Owlv2Vision"), "patch_embedding"),
}
_PREFIXES = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
_BLOCKS = ("layers", "encoder.layers", "encoder.layer", "model.layer", "layer")
_BEFORE_BLOCKS = ("pos_drop", "norm_pre", "pre_layrnorm", "pre_layernorm")
# Where else recomputing may start: transformers checkpoints a block's `forward`, without the block's hooks.
_ENTRANCES = ("norm1", "layer_norm1", "layernorm_before", "attn")


@dataclass
class Tower:
    """One of timm's or transformers' ViTs."""

    root: Any
    in_timm: bool
    embedding: Any
    patches: nn.Module  # inside `embedding`; gives the map (batch, C, H, W)
    blocks: Any
    num_prefix_tokens: int
    shuffles: bool = False  # as MAE does, even when it masks nothing

    @property
    def tracker(self) -> GridTracker:
        return vars(self.root).setdefault("_grid_tracker", GridTracker())

    def track_grid(self, needed: bool) -> None:
        """Hand the grid to the blocks, or leave no trace of having done so."""
        self.tracker.detach()
        if not needed:
            del self.root._grid_tracker
            return
        steps = [*_children(self.root, _BEFORE_BLOCKS), *self.blocks]
        entrances = [module for block in self.blocks for module in _children(block, _ENTRANCES)]
        self.tracker.watch_embedding(self.embedding, self.patches, self.shuffles)
        self.tracker.watch_tokens(entered=steps + entrances, left=steps)
        self.tracker.watch_for_a_new_embedding(self.root, self.in_timm)
        if type(self.root).__module__.startswith("transformers."):  # a subclass may make masks of its own
            self.tracker.watch_mask(self.root)


def as_tower(module: Any) -> Tower | None:
    if isinstance(module, VisionTransformer | Eva):
        embedding = module.patch_embed
        if not isinstance(embedding, PatchEmbed | HybridEmbed):
            raise InputError(
                f"the order of {type(embedding).__name__}'s tokens is unknown; linearize reads the grid from "
                "timm's PatchEmbed or HybridEmbed"
            )
        return Tower(module, True, embedding, embedding.proj, module.blocks, module.num_prefix_tokens)
    embeddings = module._modules.get("embeddings")
    family = _family(embeddings)
    if family is None:
        return None
    blocks = next(iter(_children(module, _BLOCKS)), None)
    if not blocks or not all(any(map(in_transformers.attends, block.modules())) for block in blocks):
        raise InputError(
            f"this release of transformers gives {type(module).__name__} no AttentionInterface; upgrade it"
        )
    tokens = [getattr(embeddings, name, None) for name in _PREFIXES]
    prefix = sum(token.numel() // token.shape[-1] for token in tokens if token is not None)
    patches = embeddings.get_submodule(_PATCHES[family])
    return Tower(module, False, embeddings, patches, blocks, prefix, shuffles=family == "ViTMAE")


def nothing_to_replace(model: nn.Module) -> InputError:
    return InputError(
        f"{type(model).__name__} has no attention that linearize can replace{_likely_cause(model)}. It takes "
        "models that hold one of our ViTs, timm's VisionTransformer or Eva, or transformers' "
        + ", ".join(family.removesuffix("Vision") for family in _PATCHES)
    )


def _family(embeddings: nn.Module | None) -> str | None:
    for kind in type(embeddings).__mro__:
        family = kind.__name__.removesuffix("Embeddings")
        if kind.__module__.startswith("transformers.") and family in _PATCHES:
            return family
    return None


def _children(module: nn.Module, paths: tuple[str, ...]) -> list[Any]:
    """Those that exist."""
    found = []
    for path in paths:
        with suppress(AttributeError):
            found.append(module.get_submodule(path))
    return found


def _likely_cause(model: nn.Module) -> str:
    classes = " ".join({type(module).__name__ for module in model.modules()})
    tensors = " ".join(name for name, _ in model.named_parameters())
    if any(isinstance(module, Backbone) for module in model.modules()):
        return ": one of our pyramids gets its attention when it is created, from attention="
    if "Conv3d" in classes or "Video" in classes or "Timesformer" in classes:
        return ": it embeds video, whose tokens fill no flat grid"
    if "NaFlex" in classes or "Siglip2" in classes:
        return ": NaFlex pads pictures of different grids to one length, under a mask"
    if any(getattr(module, "shift_size", None) is not None for module in model.modules()):
        return ": it attends within windows, under a shift mask, in linear time. `lisa linearize` takes Swin"
    if "relative_position" in tensors or "rel_pos" in tensors:
        return ": its attention has a relative position bias"
    return ""
