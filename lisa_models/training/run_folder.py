"""A training run's folder: its settings, its results, and which images it has learnt from."""

import hashlib
import io
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lisa_models.errors import InputError
from lisa_models.models.folder import is_as_saved, model_files, write_model_files
from lisa_models.pictures.class_folders import TRAINING_NAMES, ClassFolders, Splits, has_validation_folder
from lisa_models.pictures.finding import EXTENSIONS, FIRST_EXTENSIONS, Say
from lisa_models.runtime.files import CURVES_FILE, SETTINGS_FILE, atomic_write
from lisa_models.runtime.output_folder import RunFolder
from lisa_models.storage.folder_config import migrated_options
from lisa_models.storage.repository import CONFIG_FILE, WEIGHTS_FILE, Repository, Source, repository_of
from lisa_models.storage.stored import trained_on
from lisa_models.training.recipe import Recipe

History = Sequence[dict[str, float]]  # each epoch's metrics
METRICS_FILE = "metrics.csv"
BLUE, ORANGE = "#0072b2", "#e69f00"  # distinct with any colour vision


@dataclass(frozen=True)
class RunSettings:
    """What a run was started with: enough to go on with it, whatever has become of its `init`."""

    recipe: Recipe
    images: dict[str, str]  # a fingerprint of each split
    model: dict[str, Any]  # its name and options
    preprocessing: dict[str, Any]
    origin: dict[str, Any] = field(default_factory=dict)  # `init`'s licence, and any teacher
    # The defaults are what runs did before these were recorded.
    piece_size: int | None = None  # the most images in one pass, if not the whole batch
    crop_aspect: float = 1.0
    split: str = "position"  # or "content": what decides whether an image is held out


class TrainingFolder(RunFolder[RunSettings]):
    """A run replaces only the results that it wrote itself.

    A checkpoint holds their checksums before it and after it, as a kill may mix the two.
    """

    command = "lisa train"
    settings_file = SETTINGS_FILE
    result_files = (CONFIG_FILE, WEIGHTS_FILE, METRICS_FILE, CURVES_FILE)
    _written: Mapping[str, str] = {}  # the results' checksums

    def _parse_settings(self, content: dict[str, Any]) -> RunSettings:
        recipe, model = Recipe(**content.pop("recipe")), content.pop("model")
        options = migrated_options(model["name"], model["options"])
        gone = model["options"].keys() - options.keys()
        given = {name: value for name, value in recipe.model_kwargs.items() if name not in gone}
        return RunSettings(replace(recipe, model_kwargs=given), model=model | {"options": options}, **content)

    def save(self, state: dict[str, Any], files: Mapping[str, bytes]) -> None:
        """The checkpoint, and then any results."""
        before, self._written = self._written, {**self._written, **_checksums(files)}
        self.save_checkpoint(state | {"results": [before, self._written]})
        if files:
            write_model_files(self.path, files)
            for name in (METRICS_FILE, CURVES_FILE):
                with atomic_write(self.path / name) as file:
                    file.write(files[name])

    def check_results(self, checkpoint: dict[str, Any]) -> tuple[list[str], bool]:
        """The results that somebody has edited, and whether all are as the checkpoint would have them."""
        paths = (self.path / name for name in self.result_files)
        found = self._written = _checksums({path.name: path.read_bytes() for path in paths if path.exists()})
        if "results" in checkpoint:
            before, after = checkpoint["results"]
            edited = [name for name in found if found[name] not in (before.get(name), after.get(name))]
            return edited, found == after
        # Without a record the config can tell: its id follows from its content, and only a run scores it.
        if not (config := Repository(self.path).read_json(CONFIG_FILE)):
            return [], False
        match config.get("extra"):
            case {"training": {"epoch": epoch}, **rest} if rest.keys() <= {"teacher"} and is_as_saved(config):
                return [], epoch == len(checkpoint["position"]["history"]) and WEIGHTS_FILE in found
        return [CONFIG_FILE, WEIGHTS_FILE], False


def render_results(model: Any, settings: RunSettings, splits: Splits, history: History) -> dict[str, bytes]:
    scores = {
        "epoch": len(history),
        "epochs": settings.recipe.epochs,
        "images": len(splits.train.paths),
        "held_out": len(splits.val.paths),
        "top1": history[-1]["val_top1"],
        "top5": history[-1]["val_top5"],
    }
    lineage = {"teacher": settings.origin["teacher"]} if "teacher" in settings.origin else {}
    names, extra = splits.train.class_names, lineage | {"training": scores}
    files = model_files(model, class_names=names, preprocessing=settings.preprocessing, extra=extra)
    curves = plot_curves(history, model.pretrained_cfg["architecture"])
    return files | {METRICS_FILE: _table(history), CURVES_FILE: curves}


def _checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def plot_curves(history: History, title: str) -> bytes:
    from matplotlib.figure import Figure  # here, since scoring needs this module and no plots
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.6))  # with fixed margins, as a layout engine would draw it twice
    figure.suptitle(title, parse_math=False)
    figure.subplots_adjust(left=0.1, right=0.98, bottom=0.14, top=0.9)
    losses, accuracy = figure.subplots(1, 2)
    epochs = [row["epoch"] for row in history]
    for axes, column, label, colour in (
        (losses, "train_loss", "training (smoothed labels)", ORANGE),
        (losses, "val_loss", "validation", BLUE),
        (accuracy, "val_top1", f"validation, {history[-1]['val_top1']:.1f}% at the end", BLUE),
    ):
        axes.plot(epochs, [row[column] for row in history], ".-", label=label, color=colour)
    for axes, quantity in ((losses, "cross-entropy"), (accuracy, "top-1 accuracy (%)")):
        axes.set(xlabel="epoch", ylabel=quantity)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()


def _table(history: History) -> bytes:
    rows = ([f"{row[name]:.6g}" for name in history[0]] for row in history)
    return "".join(",".join(cells) + "\n" for cells in (history[0], *rows)).encode()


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
    if seen is None and not folders.val and folders.train.keys() & (_config(init).get("label_names") or ()):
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
