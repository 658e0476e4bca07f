"""How alike two ViTs' outputs are: as a score, and as the losses that a conversion lowers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.training.hardware import Hardware

SUMMARY_WEIGHT_IN_STREAMS = 0.2


@dataclass(frozen=True)
class Likeness:
    """Mean cosines between the final features. Without a class token, the pooled patches stand in for it."""

    images: int
    class_token: float
    patches: float
    same_class: float | None  # the share of images that both classifiers put in the same class


@torch.no_grad()
def final_tokens(model: Any, images: Tensor, hardware: Hardware) -> Tensor:
    with hardware.autocast():
        return model.forward_features(images).float()


def summary(model: Any, tokens: Tensor) -> Tensor:
    """One vector for each image: the class token, unless the model pools its patches."""
    if model.global_pool.startswith("token"):
        return tokens[:, 0]
    return model.fc_norm(tokens[:, model.num_prefix_tokens :].mean(1))


def cosines(model: Any, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, the summaries' cosine and the patches' mean cosine."""
    patches = F.cosine_similarity(tokens, targets, dim=-1)[:, model.num_prefix_tokens :]
    return F.cosine_similarity(summary(model, tokens), summary(model, targets), dim=-1), patches.mean(1)


@torch.no_grad()
def measure(teacher: Any, student: Any, outputs: Iterable[tuple[Tensor, Tensor]]) -> Likeness:
    """`outputs` gives batches of the teacher's and the student's final tokens."""
    rows = []
    for targets, tokens in outputs:
        same = teacher.forward_head(targets).argmax(-1) == student.forward_head(tokens).argmax(-1)
        rows.append(torch.stack([*cosines(teacher, tokens, targets), same.view(len(same), -1)[:, 0]], dim=1))
    table = torch.cat(rows)
    class_token, patches, same_class = table.mean(0).tolist()
    is_comparable = 0 < teacher.num_classes == student.num_classes and teacher.global_pool != ""
    return Likeness(len(table), class_token, patches, same_class if is_comparable else None)


def stream_error(tokens: Tensor, targets: Tensor, num_prefix_tokens: int) -> Tensor:
    """Each token's squared error over its target's squared length, so that no huge token dominates."""
    errors = (tokens - targets).square().sum(-1) / targets.square().sum(-1).clamp_min(1e-12)
    if num_prefix_tokens == 0:
        return errors.mean()
    prefix, patches = errors[:, :num_prefix_tokens].mean(), errors[:, num_prefix_tokens:].mean()
    return torch.lerp(patches, prefix, SUMMARY_WEIGHT_IN_STREAMS)
