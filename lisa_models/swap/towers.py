"""The blocks and prefix tokens of a plain ViT, for whoever reads its tokens as a map.

Only families whose order of tokens is known are taken: prefix tokens, then the patches row by row.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from timm.layers import HybridEmbed, PatchEmbed
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer

# transformers' families, by the class of a tower's `embeddings`.
_FAMILIES = {
    *("ViT", "DeiT", "ViTMAE", "ViTMSN", "IJepa", "Dinov2", "Dinov2WithRegisters", "DPTViT", "DINOv3ViT"),
    *("CLIPVision", "SiglipVision", "OwlViTVision", "Owlv2Vision"),
}
_PREFIXES = ("cls_token", "class_embedding", "distillation_token", "register_tokens")


class Tower(NamedTuple):
    blocks: Any
    num_prefix_tokens: int


def as_tower(module: Any) -> Tower | None:
    if isinstance(module, VisionTransformer | Eva):
        is_known = isinstance(module.patch_embed, PatchEmbed | HybridEmbed)
        return Tower(module.blocks, module.num_prefix_tokens) if is_known else None
    embeddings = module._modules.get("embeddings")
    if any(kind.__name__.removesuffix("Embeddings") in _FAMILIES for kind in type(embeddings).__mro__):
        tokens = [getattr(embeddings, name, None) for name in _PREFIXES]
        prefix = sum(token.numel() // token.shape[-1] for token in tokens if token is not None)
        for path in ("layers", "encoder.layers", "encoder.layer", "model.layer", "layer"):
            with suppress(AttributeError):
                return Tower(module.get_submodule(path), prefix)
    return None
