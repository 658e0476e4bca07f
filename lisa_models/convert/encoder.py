"""Any ViT as a function from pictures to features, whichever library it comes from."""

import copy
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lisa_models.training.hardware import Hardware


class Features(NamedTuple):
    summary: Tensor  # (batch, C): the class token, or the pooled vector of a model that has none
    patches: Tensor  # (batch, H·W, C), row by row
    labels: Tensor | None  # (batch, k): the classifier's answer, if there is one


class Encoder:
    """A model with timm's methods. A subclass reads another library's."""

    def __init__(self, model: Any, patch_size: int, multi_label: bool = False) -> None:
        self.model, self.patch_size, self.multi_label = model, patch_size, multi_label
        self.classifies = True  # if the model has a classifier
        self.device = torch.device("cpu")
        self._autocast: Any = nullcontext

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
            pooled, patches, logits = self._run(images)
        labels = None
        if logits is not None and self.classifies:
            is_yes_or_no = self.multi_label or logits.shape[-1] == 1
            labels = logits > 0 if is_yes_or_no else logits.argmax(-1, keepdim=True)
        return Features(pooled.float(), patches.float(), labels)

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The summary, the patches, and the logits if there are any."""
        model = self.model
        tokens = model.forward_features(images)
        logits = model.forward_head(tokens) if model.num_classes and model.global_pool else None
        return summary(model, tokens), tokens[:, model.num_prefix_tokens :], logits


def summary(model: Any, tokens: Tensor) -> Tensor:
    """One vector for each image: the class token, unless the model pools its patches."""
    if getattr(model, "attn_pool", None) is not None:
        return model.forward_head(tokens, pre_logits=True)
    if model.global_pool.startswith("token"):
        return tokens[:, 0]
    return model.fc_norm(tokens[:, model.num_prefix_tokens :].mean(1))
