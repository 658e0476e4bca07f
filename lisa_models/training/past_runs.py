"""The images that a run began with, and those that a saved model has learnt from."""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from lisa_models.errors import InputError
from lisa_models.pictures.finding import EXTENSIONS, FIRST_EXTENSIONS, Say
from lisa_models.storage.repository import CONFIG_FILE, Source, repository_of
from lisa_models.storage.stored import trained_on
from lisa_models.training.class_folders import TRAINING_NAMES, ClassFolders, Splits, has_validation_folder
from lisa_models.training.run_folder import RunSettings, TrainingFolder


def splits_of_run(settings: RunSettings, root: Path, say: Say, seen: Set[str] = frozenset()) -> Splits | None:
    """The images that a run began with, if `root` still holds just those. `seen` is its own record."""
    recipe, by_position = settings.recipe, settings.split == "position"
    for extensions in (EXTENSIONS, FIRST_EXTENSIONS):
        said: list[str] = []
        folders = ClassFolders.read(root, said.append, extensions)
        splits = folders.split(recipe.val_share, recipe.seed, said.append, seen, by_position)
        if splits.fingerprints == settings.images:
            for message in said:
                say(message)
            return splits
    return None


def seen_before_training(model: Any, init: str, folders: ClassFolders) -> Set[str]:
    """The content ids that a run from `init` must not hold out."""
    seen = _seen(model, init, folders.root)
    if (
        seen is None
        and not folders.val
        and folders.train.keys() & set(_config(init).get("label_names") or ())
    ):
        raise InputError(
            f"{init} keeps no record of its training images, and its dataset has changed or is gone, so any "
            f"held out of {folders.root} might be among them. Put images that it has never seen in "
            "val/CLASS/, and the others in train/CLASS/."
        )
    return seen or frozenset()


def seen_before_scoring(model: Any, source: Source, root: Path) -> Set[str]:
    """The content ids that a score on `root` must leave out."""
    seen = _seen(model, source, root)
    if seen is None and (settings := _settings(source)):
        data, place = Path(settings.recipe.data), root.resolve()
        is_training_split = place.parent == data and place.name.lower() in TRAINING_NAMES
        if is_training_split or (place == data and not has_validation_folder(root)):
            raise InputError(
                f"{source} keeps no record of its training images, and {data} has changed since, so they "
                "cannot be left out. Name images that it has never seen, or add --include-trained."
            )
    return seen or frozenset()


def _seen(model: Any, source: Source, root: Path) -> Set[str] | None:
    """A run whose weights keep no record is repeated on its dataset. `None` if that is not possible."""
    if recorded := trained_on(model):
        return recorded
    if settings := _settings(source):
        for data in (Path(settings.recipe.data), root):  # it may have moved
            with suppress(InputError, OSError):
                if splits := splits_of_run(settings, data, lambda message: None):
                    return splits.trained_on
        return None
    return None if "training" in (_config(source).get("extra") or {}) else frozenset()


def _config(source: Source) -> dict[str, Any]:
    repository = repository_of(source)
    return repository.read_json(CONFIG_FILE) if repository.may_hold_files else {}


def _settings(source: Source) -> RunSettings | None:
    place = repository_of(source).location  # a run's settings are never on the Hub
    return TrainingFolder(place).load_settings() if isinstance(place, Path) and place.is_dir() else None
