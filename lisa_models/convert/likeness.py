"""How alike two models' outputs are: as a score, and as the loss that a conversion lowers."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.convert.chain import Stream
from lisa_models.loading.encoder import Features

SUMMARY_WEIGHT, SUMMARY_WEIGHT_IN_STREAMS = 0.5, 0.2
ROUNDING = 1e-5  # of the features' length


@dataclass(frozen=True)
class Likeness:
    """Mean cosines between the final features. Without a class token, the pooled vector stands in for it."""

    images: int
    class_token: float
    patches: float
    same_class: float | None  # the share of images to which both classifiers give the same labels
    stages: tuple[float, ...] | None = None  # after each of a pyramid's stages; the last is `patches`


def cosines(wanted: Features, got: Features) -> tuple[Tensor, Tensor]:
    """For each image, the summaries' cosine and the patches' mean cosine."""
    patches = _patch_cosines(wanted.patches, got.patches)
    return F.cosine_similarity(wanted.summary, got.summary, dim=-1), patches


def _patch_cosines(wanted: Tensor, got: Tensor) -> Tensor:
    return F.cosine_similarity(wanted, got, dim=-1).mean(1)


def is_exact(wanted: Features, got: Features) -> bool:
    return bool((wanted.patches - got.patches).norm() <= ROUNDING * wanted.patches.norm())


def measure(outputs: Iterable[tuple[Features, Features]]) -> tuple[Likeness, bool]:
    """From batches of the teacher's and the student's features: their likeness, and if they are the same."""
    alike, agreements, exact = [], [], True
    for wanted, got in outputs:
        stages = map(_patch_cosines, wanted.stages, got.stages)
        alike.append(torch.stack([*cosines(wanted, got), *stages], dim=1))
        exact = exact and is_exact(wanted, got)
        if wanted.labels is not None and got.labels is not None:
            agreements.append((wanted.labels == got.labels).all(1))
    table = torch.cat(alike)
    class_token, patches, *earlier = table.mean(0).tolist()
    same_class = torch.cat(agreements).float().mean().item() if agreements else None
    by_stage = (*earlier, patches) if earlier else None
    return Likeness(len(table), class_token, patches, same_class, by_stage), exact


def feature_error(got: Features, wanted: Features, full_batch: int) -> Tensor:
    """The cosine distance of the final features."""
    summaries, patches = cosines(wanted, got)
    # A sum, so that the lone image of a large step weighs no more than any other.
    return torch.lerp((1 - patches).mean(), (1 - summaries).sum() / full_batch, SUMMARY_WEIGHT)


def stream_error(got: Stream, wanted: Stream) -> Tensor:
    """Each token's squared error over its target's squared length, so that no huge token dominates."""
    num_prefix_tokens = got.num_prefix_tokens
    # A linear PVT has no class token.
    targets = wanted.tokens[:, wanted.num_prefix_tokens - num_prefix_tokens :]
    errors = (got.tokens - targets).square().sum(-1) / targets.square().sum(-1).clamp_min(1e-12)
    if num_prefix_tokens == 0:
        return errors.mean()
    prefix, patches = errors[:, :num_prefix_tokens].mean(), errors[:, num_prefix_tokens:].mean()
    return torch.lerp(patches, prefix, SUMMARY_WEIGHT_IN_STREAMS)
