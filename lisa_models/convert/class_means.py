"""Top-1 accuracy by the nearest class mean, which scores features that have no classifier."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.convert.choosing import Chooser
from lisa_models.convert.loader import Picture
from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder
from lisa_models.pictures.sizes import Size, patch_count, size_text
from lisa_models.training.class_folders import LabelledImages, read_splits

IMAGES_PER_MEAN = 50
VAL_SHARE = 0.2
PATCHES_PER_BATCH = 4096


@dataclass(frozen=True)
class ClassMeanScores:
    """Percentages, with each model held to its own means, and the class tokens' cosine on the same images."""

    size: Size
    images: int
    teacher: float
    student: float
    class_token: float

    def text(self) -> str:
        return (
            f"Top-1 by nearest class mean, on {self.images:,} images at "
            f"{size_text(self.size, grouped=True)} pixels: "
            f"teacher {self.teacher:.1f}%, student {self.student:.1f}% "
            f"(class token's cosine {self.class_token:.3f})."
        )


class ClassMeans:
    """Class folders: the images that give the means, and those that are scored."""

    def __init__(self, root: Path, chooser: Chooser) -> None:
        self.loader, self.reporter = chooser.loader, chooser.reporter
        train, val = read_splits(root, VAL_SHARE, 0, self.reporter.say)
        self.train = _readable(train, IMAGES_PER_MEAN, chooser)
        self.val = _readable(val, len(val.paths), chooser)
        chooser.skipped.say_count()

    def score(self, teacher: Encoder, student: Encoder, size: Size) -> ClassMeanScores:
        batch_size = max(1, PATCHES_PER_BATCH // patch_count(size, teacher.patch_size))

        def features(images: LabelledImages) -> Tensor:
            """`(2, images, C)`: the teacher's and the student's, of unit length."""
            batches = self.loader.plain_batches([Picture(path) for path in images.paths], size, batch_size)
            pairs = [
                torch.stack([teacher(x).summary, student(x).summary]).cpu()
                for x in self.reporter.track(batches, "Scoring", -(-len(images.paths) // batch_size))
            ]
            return F.normalize(torch.cat(pairs, dim=1), dim=-1)

        train, val = self.train, self.val
        known, scored = features(train), features(val)
        sums = known.new_zeros(2, len(train.class_names), known.shape[-1]).index_add(
            1, torch.tensor(train.labels), known
        )
        guesses = (scored @ F.normalize(sums, dim=-1).mT).argmax(-1)
        top1 = 100 * (guesses == torch.tensor(val.labels)).double().mean(1)
        return ClassMeanScores(
            size, len(val.paths), top1[0].item(), top1[1].item(), scored.prod(0).sum(-1).mean().item()
        )


def _readable(images: LabelledImages, per_class: int, chooser: Chooser) -> LabelledImages:
    by_class: dict[str, list[Path]] = {}
    for path, label in zip(images.paths, images.labels, strict=True):
        by_class.setdefault(images.class_names[label], []).append(path)
    for name, paths in by_class.items():
        by_class[name] = [picture.path for picture in chooser.sample(paths, per_class)]
        if not by_class[name]:
            raise InputError(f"none of the images in {paths[0].parent} can be read. Replace them.")
    return LabelledImages.from_classes(by_class, images.class_names)
