"""Any ViT or pyramid as a function from pictures to features, whichever library it comes from."""

import copy
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lisa_models.models.backbone import Backbone, pool
from lisa_models.models.blocks import to_tokens
from lisa_models.runtime.hardware import Hardware


class Features(NamedTuple):
    summary: Tensor  # (batch, C): the class token, or the pooled vector of a model that has none
    patches: Tensor  # (batch, H·W, C), row by row
    labels: Tensor | None  # (batch, k): the classifier's answer, if there is one
    stages: tuple[Tensor, ...] = ()  # a pyramid's outputs before its last, each like `patches`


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
        return summary(model, final), patches_of(model, final), _logits(model, final)


class PyramidEncoder(Encoder):
    """One of ours. Its `patch_size` only counts work: a ViT's patch costs about 4 × 4 of its finest cells."""

    def _run(self, images: Tensor) -> tuple[Any, ...]:
        model = self.model
        final, stages = model.forward_intermediates(images, output_fmt="NLC")
        return summary(model, final), patches_of(model, final), _logits(model, final), *stages[:-1]


def encoder_of(model: Backbone, multi_label: bool = False) -> Encoder:
    finest, coarsest = model.reductions[0], model.reductions[-1]
    kind = PyramidEncoder if is_pyramid(model) else Encoder
    return kind(model, min(4 * finest, coarsest), multi_label)


def is_pyramid(model: Any) -> bool:
    return isinstance(model, Backbone) and model.levels_name != "blocks"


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
