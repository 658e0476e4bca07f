"""From a folder of class folders to labelled lists of images, and to those that may be scored.

A picture is known by its content, so no copy or new name can bring a training image into a score.
"""

import functools
import hashlib
import os
import random
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from timm.data import ImageNetInfo

from lisa_models.errors import InputError
from lisa_models.pictures.finding import (
    EXTENSIONS,
    Say,
    Search,
    content_id,
    counted,
    draw,
    find_images,
    listed,
)

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation")
LAYOUT = (
    "Put each class's images in a folder of its own: DATA/CLASS/ or DATA/train/CLASS/ and DATA/val/CLASS/."
)

ImagesByClass = dict[str, list[Path]]
Ids = Mapping[Path, str]


@dataclass(frozen=True)
class LabelledImages:
    paths: list[Path]
    labels: list[int]
    class_names: list[str]

    @classmethod
    def from_classes(cls, images: ImagesByClass, class_names: Sequence[str]) -> "LabelledImages":
        labelled = [(path, label) for label, name in enumerate(class_names) for path in images.get(name, [])]
        return cls([path for path, _ in labelled], [label for _, label in labelled], list(class_names))

    @classmethod
    def unlabelled(cls, paths: Sequence[Path]) -> "LabelledImages":
        return cls(list(paths), [0] * len(paths), [])

    def fingerprint(self, root: Path) -> str:
        """Changes when an image is added, removed or renamed, but not when `root` moves."""
        names = (os.fsencode(path.relative_to(root).as_posix()) for path in self.paths)
        return hashlib.sha256(b"\0".join(names)).hexdigest()


@dataclass(frozen=True)
class Splits:
    train: LabelledImages
    val: LabelledImages  # without any picture in `trained_on`
    trained_on: frozenset[str]  # the content ids of `train`, and of whatever the model saw before
    fingerprints: dict[str, str]  # of both sides, before any picture was left out of the score


@dataclass(frozen=True)
class ClassFolders:
    """A dataset as it lies on the disk."""

    root: Path
    train: ImagesByClass
    val: ImagesByClass  # empty without a validation folder
    ids: Ids

    @classmethod
    def read(cls, root: Path, say: Say, extensions: Collection[str] = EXTENSIONS) -> "ClassFolders":
        train_folder, val_folder = _find_split(root, TRAINING_NAMES), _find_split(root, VALIDATION_NAMES)
        if val_folder and not train_folder:
            raise InputError(f"{root} has {val_folder.name}/ but no class folders in train/. {LAYOUT}")
        if train_folder:
            _name_what_lies_beside(train_folder, val_folder, say)
        train = _read_classes(train_folder or root, say, extensions)
        if len(train) < 2:
            raise InputError(
                f"{train_folder or root} holds one class, {listed(train)}, and training needs two. {LAYOUT}"
            )
        val = _read_classes(val_folder, say, extensions) if val_folder else {}
        differences = [
            f"only {folder} has {listed(extra)}"
            for folder, extra in ((train_folder, train.keys() - val), (val_folder, val.keys() - train))
            if extra
        ]
        if val and differences:
            raise InputError(f"the classes differ: {'; '.join(differences)}. Give both the same classes.")
        return cls(root, train, val, _identify([train, val], say))

    def split(
        self, share: float, seed: int, say: Say, seen: Set[str] = frozenset(), by_position: bool = False
    ) -> Splits:
        """Without a validation folder, about `share` of each class is held out. `seen` is never scored."""
        train, val = self.train, self.val
        if not val:
            chosen = self._draw_by_position(share, seed) if by_position else self._draw(share, seed, seen)
            if not chosen:
                raise InputError(
                    f"{self.root} has one image per class, copies aside, so none can be held out. Add images."
                    if seen.isdisjoint(self.ids.values())
                    else f"the model was already trained on the images in {self.root}, so none can be held "
                    "out. Add some that it has not seen."
                )
            train, val = _only(train, lambda path: path not in chosen), _only(train, chosen.__contains__)
            say(
                f"There are no class folders in val/, so {len(chosen):,} images are held out "
                f"(about {share:.0%} of each class, seed {seed})."
            )
        trained_on = frozenset(seen) | {self.ids[path] for paths in train.values() for path in paths}
        scored = _unseen(val, self.ids, trained_on, "Put other images in val/.", say)
        training, validation, held_out = (
            LabelledImages.from_classes(images, list(train)) for images in (train, val, scored)
        )
        return Splits(training, held_out, trained_on, fingerprints(self.root, training, validation))

    def _draw(self, share: float, seed: int, seen: Set[str]) -> set[Path]:
        """The pictures to hold out: those whose content, hashed with `seed`, draws a number below `share`.

        A class keeps a picture on each side. One that has been `seen` gives its place to the next in line.
        """
        chosen: set[str] = set()
        for paths in self.train.values():
            draws = {self.ids[path]: draw(self.ids[path], seed) for path in paths}
            count = min(max(1, sum(number < share for number in draws.values())), len(draws) - 1)
            chosen.update(sorted(draws.keys() - seen, key=draws.__getitem__)[:count])
        return {path for path, content in self.ids.items() if content in chosen}

    def _draw_by_position(self, share: float, seed: int) -> set[Path]:
        """The draw of runs whose settings name no `split`. Any added picture changes it."""
        generator, chosen = random.Random(seed), set()
        for paths in self.train.values():
            chosen.update(generator.sample(paths, min(max(1, round(share * len(paths))), len(paths) - 1)))
        return chosen


def read_splits(root: Path, val_share: float, seed: int, say: Say) -> tuple[LabelledImages, LabelledImages]:
    """The training and validation images, for a model that has seen none of them."""
    splits = ClassFolders.read(root, say).split(val_share, seed, say)
    return splits.train, splits.val


def fingerprints(root: Path, train: LabelledImages, val: LabelledImages) -> dict[str, str]:
    return {"train": train.fingerprint(root), "val": val.fingerprint(root)}


def read_evaluation_set(
    root: Path, class_names: Sequence[str] | None, num_classes: int, say: Say, seen: Set[str] = frozenset()
) -> LabelledImages:
    """The images of `root/val`, or else of `root`, labelled in the order of a model's classes.

    Those whose content id is in `seen` are left out.
    """
    val_folder, train_folder = _find_split(root, VALIDATION_NAMES), _find_split(root, TRAINING_NAMES)
    folder = val_folder or train_folder or root
    which_split = InputError(f"{root} has no val/ folder. Name the split to score, such as {root / 'test'}.")
    if folder == root and _find_split(root, ["test"]):
        raise which_split
    images = _read_classes(folder, say)
    ids = _identify([images], say)
    if folder == train_folder and seen.isdisjoint(ids.values()):  # so none was held out of it either
        raise which_split
    if not class_names:
        if len(images) != num_classes:
            raise InputError(
                f"the model has {num_classes} unnamed classes and {folder} has {len(images)}. "
                "Give it one folder per class; they are numbered in sorted order."
            )
        class_names = list(images)
    imagenet = ImageNetInfo()  # whose folders are named by WordNet's ids, and whose models by descriptions
    if list(class_names) == imagenet.label_descriptions() and images.keys() <= set(imagenet.label_names()):
        class_names = imagenet.label_names()
    class_names = [unicodedata.normalize("NFC", name) for name in class_names]  # as the folders' names are
    if shared := [name for name in images if class_names.count(name) > 1]:
        raise InputError(
            f"the model has several classes named {listed(shared)}, so a folder cannot say which it holds. "
            "Tell them apart in the label_names of its config.json, and name the folders after those."
        )
    if unknown := images.keys() - class_names:
        raise InputError(
            f"{folder} has classes that the model lacks: {listed(unknown)}. "
            f"Name the folders after the model's classes: {listed(class_names)}."
        )
    remedy = "Name other images, or add --include-trained for a score that says nothing of new ones."
    return LabelledImages.from_classes(_unseen(images, ids, seen, remedy, say), class_names)


def has_validation_folder(root: Path) -> bool:
    return _find_split(root, VALIDATION_NAMES) is not None


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. {LAYOUT}")
    return Search().entries(folder)[0]


def _find_split(root: Path, names: Sequence[str]) -> Path | None:
    """A split holds class folders, which tells it from a class of railway pictures called `train`."""
    for folder in _subfolders(root):
        if folder.name.lower() in names and any(map(find_images, _subfolders(folder))):
            return folder
    return None


def _name_what_lies_beside(train_folder: Path, val_folder: Path | None, say: Say) -> None:
    search = Search()
    folders, loose = search.entries(train_folder.parent)
    search.leave_out(loose, "outside any class folder")
    search.report(train_folder.parent, say)
    counts = {f.name: len(find_images(f)) for f in folders if f not in (train_folder, val_folder)}
    if total := sum(counts.values()):
        say(
            f"The classes are in {train_folder}. Skipping {counted(total, 'image')} in the folders "
            f"beside it: {listed(name for name, count in counts.items() if count)}."
        )


def _read_classes(folder: Path, say: Say, extensions: Collection[str] = EXTENSIONS) -> ImagesByClass:
    search = Search(extensions)
    subfolders, loose = search.entries(folder)
    search.leave_out(loose, "outside any class folder")
    classes: ImagesByClass = {}
    for subfolder in subfolders:
        name = unicodedata.normalize("NFC", subfolder.name)  # macOS may store an accent as two characters
        if images := search.images(subfolder):
            classes.setdefault(name, []).extend(images)
        else:
            search.leave_out([subfolder], "without images")
    search.report(folder, say)
    names = {name.lower() for name in classes}
    if not classes or ("train" in names and names <= {"train", "test", *VALIDATION_NAMES}):
        raise InputError(f"{folder} holds no class folders with images. {LAYOUT}")
    return classes


def _identify(splits: Sequence[ImagesByClass], say: Say) -> Ids:
    """Each picture's content id.

    A folder in two classes is refused. Single pictures are only named: published datasets have some.
    """
    ids = {}
    real_folder = functools.cache(Path.resolve)
    folders: dict[Path, tuple[str, Path]] = {}
    pictures: dict[str, tuple[str, Path]] = {}
    doubles = []
    for name, path in ((name, path) for split in splits for name, paths in split.items() for path in paths):
        first_name, first = folders.setdefault(real_folder(path.parent), (name, path.parent))
        if first_name != name:
            raise InputError(
                f"{first} and {path.parent} are one folder, so its images would be both "
                f"{first_name!r} and {name!r}. Remove the link that joins them."
            )
        ids[path] = content_id(path)
        first_name, first = pictures.setdefault(ids[path], (name, path))
        if first_name != name:
            doubles.append(f"{first} and {path}")
    if doubles:
        say(f"Copies or links put {counted(len(doubles), 'image')} in two classes, such as {doubles[0]}.")
    return ids


def _only(images: ImagesByClass, keep: Callable[[Path], bool]) -> ImagesByClass:
    return {name: list(filter(keep, paths)) for name, paths in images.items()}


def _unseen(images: ImagesByClass, ids: Ids, seen: Set[str], remedy: str, say: Say) -> ImagesByClass:
    """The pictures that may be scored. The others are counted, and it is an error if none is left."""
    kept = _only(images, lambda path: ids[path] not in seen)
    known = [path for paths in images.values() for path in paths if ids[path] in seen]
    if not any(kept.values()):
        raise InputError(
            f"every image to be scored, such as {known[0]}, is a training image or a copy of one. {remedy}"
        )
    if known:
        say(
            f"The score leaves out {counted(len(known), 'image')} that the model was or is trained on, "
            f"such as {known[0]}."
        )
    return kept
