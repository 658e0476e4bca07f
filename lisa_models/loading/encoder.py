"""Any ViT or pyramid as a function from pictures to features, whichever library it comes from."""

import copy
import inspect
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from timm.layers import HybridEmbed, PatchEmbed, to_2tuple
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone, Pyramid, pool
from lisa_models.models.blocks import to_tokens
from lisa_models.runtime.hardware import Hardware

# transformers' ViTs that give their prefix tokens and then their patches row by row, by the class of their
# `embeddings`. Another order would give wrong maps and no error, so no model is taken by its looks.
_FAMILIES = (
    *("ViT", "DeiT", "ViTMAE", "ViTMSN", "IJepa", "Dinov2", "Dinov2WithRegisters", "DPTViT", "DINOv3ViT"),
    *("CLIPVision", "SiglipVision", "OwlViTVision", "Owlv2Vision"),
)
_PREFIX_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
_BLOCKS = ("layers", "encoder.layers", "encoder.layer", "model.layer", "layer")


class Features(NamedTuple):
    summary: Tensor  # (batch, C): the class token, or the pooled vector of a model that has none
    patches: Tensor  # (batch, H·W, C), row by row
    labels: Tensor | None  # (batch, k): the classifier's answer, if there is one
    stages: tuple[Tensor, ...] = ()  # a pyramid's outputs before its last, each like `patches`


def cosines(wanted: Features, got: Features) -> tuple[Tensor, Tensor]:
    """For each image, the summaries' cosine and the patches' mean cosine."""
    patches = F.cosine_similarity(wanted.patches, got.patches, dim=-1).mean(1)
    return F.cosine_similarity(wanted.summary, got.summary, dim=-1), patches


class Encoder:
    """A model with timm's methods. A subclass reads another library's."""

    def __init__(self, model: Any, patch_size: int, multi_label: bool = False) -> None:
        self.model, self.patch_size, self.multi_label = model, patch_size, multi_label
        self.classifies = True  # if the model has a classifier
        self.device = torch.device("cpu")
        self._autocast: Any = nullcontext

    @property
    def stride(self) -> int:
        """Of the final features, in pixels."""
        return self.model.reductions[-1] if is_pyramid(self.model) else self.patch_size

    def to(self, hardware: Hardware) -> Self:
        self.model.to(hardware.device)
        self.device, self._autocast = hardware.device, hardware.autocast
        return self

    def around(self, model: Any) -> Self:
        """The same encoder for a student of this model."""
        other = copy.copy(self)
        other.model = model.to(self.device)
        return other

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        with self._autocast():
            pooled, patches, logits, *stages = self._run(images)
        labels = None
        if logits is not None and self.classifies:
            is_yes_or_no = self.multi_label or logits.shape[-1] == 1
            labels = logits > 0 if is_yes_or_no else logits.argmax(-1, keepdim=True)
        return Features(pooled.float(), patches.float(), labels, tuple(stage.float() for stage in stages))

    def _run(self, images: Tensor) -> tuple[Any, ...]:
        """The summary, the patches, the logits if there are any, and then any earlier stages."""
        model = self.model
        final = model.forward_features(images)
        return (
            summary(model, final),
            patches_of(model, final),
            _logits(model, final) if self.classifies else None,
        )


class PyramidEncoder(Encoder):
    """One of ours. Its `patch_size` only counts work: a ViT's patch costs about 4 × 4 of its finest cells."""

    def _run(self, images: Tensor) -> tuple[Any, ...]:
        model = self.model
        final, stages = model.forward_intermediates(images, output_fmt="NLC")
        return summary(model, final), patches_of(model, final), _logits(model, final), *stages[:-1]


class _TransformersEncoder(Encoder):
    """A vision tower, or a classifier that holds one."""

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        tower = vision_tower(self.model)[1]
        count = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
        in_order = torch.arange(count, dtype=torch.float32, device=images.device).expand(len(images), -1)
        offered = {"interpolate_pos_encoding": True, "noise": in_order}  # MAE shuffles its patches by `noise`
        taken = inspect.signature(tower.forward).parameters
        caught: list[Any] = []
        with tower.register_forward_hook(lambda module, inputs, output: caught.append(output)):
            answer = self.model(images, **{name: offered[name] for name in offered if name in taken})
        output = caught[0]
        tokens = output["last_hidden_state"] if "last_hidden_state" in output else output.feature_maps[-1]
        # A dense pooler is a head, and is random in a model that was saved without one.
        if "pooler_output" in output and getattr(tower, "pooler", None) is None:
            summary = output.pooler_output
        else:
            summary = tokens[:, 0] if tokens.shape[1] > count else tokens.mean(1)
        return summary, tokens[:, -count:], answer.get("logits")


def encoder_of(model: Any, multi_label: bool = False) -> Encoder:
    if isinstance(model, Backbone):
        kind = PyramidEncoder if is_pyramid(model) else Encoder
        return kind(model, min(4 * model.reductions[0], model.reductions[-1]), multi_label)
    if _is_timms_vit(model):
        return Encoder(model, model.feature_info[-1]["reduction"], multi_label)
    return _TransformersEncoder(model, to_2tuple(vision_tower(model)[1].config.patch_size)[0], multi_label)


def layers_of(model: Any) -> tuple[list[nn.Module], int]:
    """A ViT's blocks or a pyramid's stages, and the number of tokens ahead of the patches."""
    if isinstance(model, Backbone) or _is_timms_vit(model):
        return list(model.levels() if isinstance(model, Backbone) else model.blocks), model.num_prefix_tokens
    tower = vision_tower(model)[1]
    blocks = next(module for path, module in tower.named_modules() if path in _BLOCKS)
    tokens = [getattr(tower.embeddings, name, None) for name in _PREFIX_TOKENS]
    return list(blocks), sum(token.numel() // token.shape[-1] for token in tokens if token is not None)


def vision_tower(model: nn.Module) -> tuple[str, Any]:
    """Of transformers' models inside `model`, the one that goes from pixels to tokens, and its name."""
    for name, module in model.named_modules():
        if type(module._modules.get("embeddings")).__name__.removesuffix("Embeddings") in _FAMILIES:
            return name, module
    raise InputError(
        f"a {type(model).__name__} holds no ViT whose order of tokens is known. "
        "Choose one that attends over one grid of patches, such as facebook/dinov2-small."
    )


def _is_timms_vit(model: Any) -> bool:
    return isinstance(model, VisionTransformer | Eva) and isinstance(
        model.patch_embed, PatchEmbed | HybridEmbed
    )


def is_pyramid(model: Any) -> bool:
    return isinstance(model, Pyramid)


def patches_of(model: Any, final: Tensor) -> Tensor:
    return to_tokens(final) if final.ndim == 4 else final[:, model.num_prefix_tokens :]


def _logits(model: Any, final: Tensor) -> Tensor | None:
    return model.forward_head(final) if model.num_classes and model.global_pool else None


def summary(model: Any, tokens: Tensor) -> Tensor:
    """One vector for each image: the class token, unless the model pools its patches."""
    if is_pyramid(model):
        return pool(tokens, model.global_pool or "avg", model.num_prefix_tokens)
    if getattr(model, "attn_pool", None) is not None:
        return model.forward_head(tokens, pre_logits=True)
    if model.global_pool.startswith("token"):
        return tokens[:, 0]
    return model.fc_norm(tokens[:, model.num_prefix_tokens :].mean(1))
