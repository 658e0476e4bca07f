"""How alike two models' outputs are: by their cosines, and by how well each tells classes apart."""

from collections.abc import Sequence, Set
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, Features, cosines
from lisa_models.pictures.batches import Loader, Picture, shuffled
from lisa_models.pictures.class_folders import ClassFolders, LabelledImages
from lisa_models.pictures.sizes import Size, patch_count

ROUNDING = 1e-5  # of the features' length
IMAGES_PER_MEAN = 50
VAL_SHARE = 0.2
PATCHES_PER_BATCH = 4096


@dataclass(frozen=True)
class Likeness:
    """Mean cosines between the final features. Without a class token, the pooled vector stands in for it."""

    images: int
    class_token: float
    patches: float
    same_class: float | None  # the share of images to which both classifiers give the same labels
    stages: tuple[float, ...] | None  # after each of a pyramid's stages; the last is `patches`
    exact: bool  # whether the student gave the teacher's own features

    @classmethod
    def of(cls, wanted: Features, got: Features) -> "Likeness":
        """From one batch of the teacher's features and the student's."""
        class_token, patches = (each.mean().item() for each in cosines(wanted, got))
        pairs = zip(wanted.stages, got.stages, strict=True)
        earlier = [F.cosine_similarity(*pair, dim=-1).mean().item() for pair in pairs]
        same_class = None
        if wanted.labels is not None and got.labels is not None:
            same_class = (wanted.labels == got.labels).all(1).float().mean().item()
        exact = bool((wanted.patches - got.patches).norm() <= ROUNDING * wanted.patches.norm())
        stages = (*earlier, patches) if earlier else None
        return cls(len(got.patches), class_token, patches, same_class, stages, exact)

    @classmethod
    def mean(cls, parts: Sequence["Likeness"]) -> "Likeness":
        images, class_tokens, patches, same, stages, exact = zip(*map(astuple, parts), strict=True)
        mean = partial(fmean, weights=images)
        same_class = None if None in same else mean(same)
        by_stage = stages[0] and tuple(map(mean, zip(*stages, strict=True)))
        return cls(sum(images), mean(class_tokens), mean(patches), same_class, by_stage, all(exact))


@dataclass(frozen=True)
class ClassMeanScores:
    """Percentages, with each model held to its own means, and the class tokens' cosine on the same images."""

    size: Size
    images: int
    teacher: float
    student: float
    class_token: float


class ClassMeans:
    """Top-1 accuracy by the nearest class mean, which scores features that have no classifier.

    Pictures whose content id is in `seen` are never scored.
    """

    def __init__(self, root: Path, loader: Loader, seen: Set[str]) -> None:
        self.loader, self.reporter = loader, loader.reporter
        splits = ClassFolders.read(root, self.reporter.say).split(VAL_SHARE, 0, self.reporter.say, seen)
        self.train = _readable(splits.train, IMAGES_PER_MEAN, loader)
        self.val = _readable(splits.val, len(splits.val.paths), loader)
        loader.count_skipped()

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

        known, scored = features(self.train), features(self.val)
        sums = known.new_zeros(2, len(self.train.class_names), known.shape[-1])
        means = F.normalize(sums.index_add(1, torch.tensor(self.train.labels), known), dim=-1)
        is_right = (scored @ means.mT).argmax(-1) == torch.tensor(self.val.labels)
        top1, cosine = 100 * is_right.double().mean(1), scored.prod(0).sum(-1).mean().item()
        return ClassMeanScores(size, len(self.val.paths), top1[0].item(), top1[1].item(), cosine)


def _readable(images: LabelledImages, per_class: int, loader: Loader) -> LabelledImages:
    by_class: dict[str, list[Path]] = {}
    for path, label in zip(images.paths, images.labels, strict=True):
        by_class.setdefault(images.class_names[label], []).append(path)
    for name, paths in by_class.items():
        by_class[name] = [picture.path for picture in loader.first_readable(shuffled(paths), per_class)]
        if not by_class[name]:
            raise InputError(f"none of the images in {paths[0].parent} can be read. Replace them.")
    return LabelledImages.from_classes(by_class, images.class_names)
