"""Top-1 accuracy by the nearest class mean, which scores features that have no classifier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.convert.likeness import final_tokens, summary
from lisa_models.convert.pictures import plain_batches, readable_sample
from lisa_models.convert.teacher import Teacher
from lisa_models.errors import InputError
from lisa_models.training.class_folders import LabelledImages, read_splits
from lisa_models.training.hardware import Hardware
from lisa_models.training.progress import Reporter

IMAGES_PER_MEAN = 50
VAL_SHARE = 0.2
BATCH_SIZE = 16


@dataclass(frozen=True)
class ClassMeanScores:
    """Percentages, with each model held to its own means, and the class tokens' cosine on the same images."""

    size: int
    images: int
    teacher: float
    student: float
    class_token: float

    def text(self) -> str:
        return (
            f"Top-1 by nearest class mean, on {self.images:,} images at {self.size:,} pixels: "
            f"teacher {self.teacher:.1f}%, student {self.student:.1f}% "
            f"(class token's cosine {self.class_token:.3f})."
        )


def read_labelled(root: Path, reporter: Reporter) -> tuple[LabelledImages, LabelledImages]:
    """The images that give the means, and those that are scored."""
    train, val = read_splits(root, VAL_SHARE, 0, reporter.say)
    return _readable(train, IMAGES_PER_MEAN, reporter), _readable(val, len(val.paths), reporter)


def _readable(images: LabelledImages, per_class: int, reporter: Reporter) -> LabelledImages:
    by_class: dict[str, list[Path]] = {}
    for path, label in zip(images.paths, images.labels, strict=True):
        by_class.setdefault(images.class_names[label], []).append(path)
    for name, paths in by_class.items():
        by_class[name] = readable_sample(paths, per_class, 0, reporter.say)
        if not by_class[name]:
            raise InputError(f"none of the images in {paths[0].parent} can be read. Replace them.")
    return LabelledImages.from_classes(by_class, images.class_names)


def score_by_class_means(
    teacher: Teacher,
    student: Any,
    splits: tuple[LabelledImages, LabelledImages],
    size: int,
    hardware: Hardware,
    reporter: Reporter,
) -> ClassMeanScores:
    def features(images: LabelledImages) -> Tensor:
        """`(2, images, C)`: the teacher's and the student's, of unit length."""
        batches = plain_batches(images.paths, teacher.preprocessing, size, BATCH_SIZE, hardware)
        pairs = [
            torch.stack(
                [summary(m, final_tokens(m, x, hardware)).detach().cpu() for m in (teacher.model, student)]
            )
            for x in reporter.track(batches, "Scoring", -(-len(images.paths) // BATCH_SIZE))
        ]
        return F.normalize(torch.cat(pairs, dim=1), dim=-1)

    train, val = splits
    known, scored = features(train), features(val)
    sums = known.new_zeros(2, len(train.class_names), known.shape[-1]).index_add(
        1, torch.tensor(train.labels), known
    )
    guesses = (scored @ F.normalize(sums, dim=-1).mT).argmax(-1)
    top1 = 100 * (guesses == torch.tensor(val.labels)).double().mean(1)
    return ClassMeanScores(
        size, len(val.paths), top1[0].item(), top1[1].item(), scored.prod(0).sum(-1).mean().item()
    )
