"""From a folder of class folders to labelled lists of images."""

import hashlib
import os
import random
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lisa_models.errors import InputError
from lisa_models.pictures.finding import EXTENSIONS, FIRST_EXTENSIONS, Search, counted, find_images, listed
from lisa_models.training.links import check_links
from lisa_models.training.run_folder import RunFolder, RunSettings

VALIDATION_NAMES = ("val", "valid", "validation")
LAYOUT = (
    "Put each class's images in a folder of its own: DATA/CLASS/ or DATA/train/CLASS/ and DATA/val/CLASS/."
)

Say = Callable[[str], None]
ImagesByClass = dict[str, list[Path]]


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


def read_splits(
    root: Path, val_share: float, seed: int, say: Say, extensions: Collection[str] = EXTENSIONS
) -> tuple[LabelledImages, LabelledImages]:
    """The training and validation images. Without a validation folder, a share of each class is held out."""
    train_folder = _find_split(root, ["train", "training"])
    val_folder = _find_split(root, VALIDATION_NAMES)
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
    check_links(train, val, say)
    if val_folder:
        differences = [
            f"only {folder} has {listed(extra)}"
            for folder, extra in ((train_folder, train.keys() - val), (val_folder, val.keys() - train))
            if extra
        ]
        if differences:
            raise InputError(f"the classes differ: {'; '.join(differences)}. Give both the same classes.")
    else:
        train, val = _hold_out(train, val_share, seed)
        held_out = sum(map(len, val.values()))
        if not held_out:
            raise InputError(f"{root} has one image per class, so none can be held out. Add images.")
        say(
            f"There are no class folders in val/, so {held_out:,} images are held out "
            f"({val_share:.0%} of each class, seed {seed})."
        )
    return LabelledImages.from_classes(train, list(train)), LabelledImages.from_classes(val, list(train))


def splits_of_run(
    settings: RunSettings, root: Path, say: Say
) -> tuple[LabelledImages, LabelledImages] | None:
    """The images that a run began with, if `root` still holds just those."""
    for extensions in (EXTENSIONS, FIRST_EXTENSIONS):
        said: list[str] = []
        splits = read_splits(root, settings.recipe.val_share, settings.recipe.seed, said.append, extensions)
        if settings.images == fingerprints(root, *splits):
            for message in said:
                say(message)
            return splits
    return None


def held_out_by(run: RunFolder, root: Path, say: Say) -> LabelledImages | None:
    """The images that `run` validated on, if `root` is the dataset that it was trained on."""
    settings = run.load_settings()
    if settings is None:
        return None
    with suppress(InputError):
        if splits := splits_of_run(settings, root, say):
            return splits[1]
    if root.resolve() == Path(settings.recipe.data) and not _find_split(root, VALIDATION_NAMES):
        say(
            f"Warning: {root} has changed since the model was trained on it, so the held-out images are "
            "unknown. A score on it includes training images, and is too high."
        )
    return None


def fingerprints(root: Path, train: LabelledImages, val: LabelledImages) -> dict[str, str]:
    return {"train": train.fingerprint(root), "val": val.fingerprint(root)}


def read_evaluation_set(
    root: Path, class_names: Sequence[str] | None, num_classes: int, say: Say
) -> LabelledImages:
    """The images of `root/val`, or else of `root`, labelled in the order of a model's classes."""
    folder = _find_split(root, VALIDATION_NAMES) or root
    if folder == root and _find_split(root, ["train", "training", "test"]):
        raise InputError(f"{root} has no val/ folder. Name the split to score, such as {root / 'test'}.")
    images = _read_classes(folder, say)
    check_links(images, {}, say)
    if not class_names:
        if len(images) != num_classes:
            raise InputError(
                f"the model has {num_classes} unnamed classes and {folder} has {len(images)}. "
                "Give it one folder per class; they are numbered in sorted order."
            )
        class_names = list(images)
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
    return LabelledImages.from_classes(images, class_names)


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


def _hold_out(images: ImagesByClass, share: float, seed: int) -> tuple[ImagesByClass, ImagesByClass]:
    generator = random.Random(seed)
    kept, held_out = {}, {}
    for name, paths in images.items():
        count = min(max(1, round(share * len(paths))), len(paths) - 1)
        chosen = set(generator.sample(paths, count))
        kept[name] = [path for path in paths if path not in chosen]
        held_out[name] = [path for path in paths if path in chosen]
    return kept, held_out
