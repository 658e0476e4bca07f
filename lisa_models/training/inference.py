"""Scoring a classifier, and predicting with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from lisa_models.errors import InputError
from lisa_models.pictures.class_folders import LabelledImages
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.loading import (
    ImageDataset,
    Preprocessing,
    evaluation_dataset,
    load_batches,
    load_partial_batches,
    ordered_draws,
)


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    top1: float


@dataclass(frozen=True)
class Scores:
    """Accuracies are percentages. The loss is the mean cross-entropy, without label smoothing."""

    images: int
    loss: float
    top1: float
    top5: float
    classes: list[ClassScore]


@torch.no_grad()
def evaluate(
    model: nn.Module, dataset: ImageDataset, batch_size: int, hardware: Hardware, reporter: Reporter
) -> Scores:
    model.eval()
    names = dataset.images.class_names
    draws = ordered_draws(len(dataset), batch_size, hardware)
    if dataset.is_cached:  # little is left to do, and workers would start afresh after every epoch
        hardware = replace(hardware, workers=0)
    totals = torch.zeros(len(names), 4, dtype=torch.float64)  # on the CPU, as MPS has no float64
    for images, labels in reporter.track(load_batches(dataset, draws, hardware), "Scoring", len(draws)):
        logits = _logits(model, images, hardware)
        hits = logits.topk(min(5, len(names))).indices == labels[:, None]
        losses = F.cross_entropy(logits, labels, reduction="none")
        per_image = torch.stack([torch.ones_like(losses), losses, hits[:, 0], hits.any(1)], dim=1)
        totals.index_add_(0, labels.cpu(), per_image.cpu().double())
    if hardware.world_size > 1:
        totals = hardware.sum(totals.to(hardware.device))
    count, loss, top1, top5 = totals.sum(0).tolist()
    classes = [
        ClassScore(name, int(seen), 100 * right / seen)
        for name, (seen, _, right, _) in zip(names, totals.tolist(), strict=True)
        if seen
    ]
    return Scores(int(count), loss / count, 100 * top1 / count, 100 * top5 / count, classes)


@torch.no_grad()
def predict(
    model: nn.Module, paths: Sequence[Path], preprocessing: Preprocessing, batch_size: int, hardware: Hardware
) -> Iterator[torch.Tensor | InputError]:
    """For each file in turn, the model's output or the reason that it has none."""
    model.eval()
    dataset = evaluation_dataset(LabelledImages.unlabelled(paths), preprocessing)
    draws = ordered_draws(len(paths), batch_size, replace(hardware, rank=0, world_size=1))  # not a share
    for images, _, failures in load_partial_batches(dataset, draws, hardware):
        logits = _logits(model, images, hardware) if len(images) else images
        require_finite(logits)
        rows = iter(logits.cpu())
        yield from (failure or next(rows) for failure in failures)


def require_finite(output: torch.Tensor) -> None:
    if not output.isfinite().all():
        raise InputError("the model's output is not finite. Try --precision fp32, or check its weights.")


def _logits(model: nn.Module, images: torch.Tensor, hardware: Hardware) -> torch.Tensor:
    with hardware.autocast():
        return model(images).float()
