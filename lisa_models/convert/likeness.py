"""How alike two ViTs' outputs are: as a score, and as the loss that a conversion lowers."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.convert.encoder import Features

SUMMARY_WEIGHT_IN_STREAMS = 0.2
ROUNDING = 1e-5  # of the features' length


@dataclass(frozen=True)
class Likeness:
    """Mean cosines between the final features. Without a class token, the pooled vector stands in for it."""

    images: int
    class_token: float
    patches: float
    same_class: float | None  # the share of images to which both classifiers give the same labels


def cosines(wanted: Features, got: Features) -> tuple[Tensor, Tensor]:
    """For each image, the summaries' cosine and the patches' mean cosine."""
    patches = F.cosine_similarity(wanted.patches, got.patches, dim=-1)
    return F.cosine_similarity(wanted.summary, got.summary, dim=-1), patches.mean(1)


def is_exact(wanted: Features, got: Features) -> bool:
    return bool((wanted.patches - got.patches).norm() <= ROUNDING * wanted.patches.norm())


def measure(outputs: Iterable[tuple[Features, Features]]) -> tuple[Likeness, bool]:
    """From batches of the teacher's and the student's features: their likeness, and if they are the same."""
    alike, agreements, exact = [], [], True
    for wanted, got in outputs:
        alike.append(torch.stack(cosines(wanted, got), dim=1))
        exact = exact and is_exact(wanted, got)
        if wanted.labels is not None and got.labels is not None:
            agreements.append((wanted.labels == got.labels).all(1))
    table = torch.cat(alike)
    class_token, patches = table.mean(0).tolist()
    same_class = torch.cat(agreements).float().mean().item() if agreements else None
    return Likeness(len(table), class_token, patches, same_class), exact


def stream_error(tokens: Tensor, targets: Tensor, num_prefix_tokens: int) -> Tensor:
    """Each token's squared error over its target's squared length, so that no huge token dominates."""
    errors = (tokens - targets).square().sum(-1) / targets.square().sum(-1).clamp_min(1e-12)
    if num_prefix_tokens == 0:
        return errors.mean()
    prefix, patches = errors[:, :num_prefix_tokens].mean(), errors[:, num_prefix_tokens:].mean()
    return torch.lerp(patches, prefix, SUMMARY_WEIGHT_IN_STREAMS)
