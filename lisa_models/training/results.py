"""The files that follow from a run's checkpoint. A run replaces only those that it wrote itself."""

import csv
import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

from lisa_models.errors import InputError
from lisa_models.models.folder import is_as_saved, model_files, write_model_files
from lisa_models.runtime.files import CURVES_FILE, atomic_write
from lisa_models.storage.repository import CONFIG_FILE, WEIGHTS_FILE, Repository
from lisa_models.storage.stored import trained_on
from lisa_models.training.loading import Preprocessing
from lisa_models.training.loop import Trainer
from lisa_models.training.plots import plot_curves
from lisa_models.training.run_folder import METRICS_FILE, TrainingFolder


class Results:
    """A checkpoint holds the checksums of the results before it and after it, as a kill may mix the two."""

    def __init__(
        self, run: TrainingFolder, trainer: Trainer, preprocessing: Preprocessing, lineage: dict[str, Any]
    ) -> None:
        self.run, self.trainer, self.preprocessing, self.lineage = run, trainer, preprocessing, lineage
        self._written: dict[str, str] = {}

    def save(self) -> None:
        """The checkpoint and then, between epochs, the results."""
        files = self._render() if self.trainer.between_epochs else {}
        before, self._written = self._written, self._written | _checksums(files)
        record = {"trained_on": sorted(trained_on(self.trainer.model)), "results": [before, self._written]}
        self.run.save_checkpoint(self.trainer.state_dict() | record)
        if files:
            write_model_files(self.run.path, files)
            for name in (METRICS_FILE, CURVES_FILE):
                with atomic_write(self.run.path / name) as file:
                    file.write(files[name])

    def resume(self, recorded: Sequence[dict[str, str]] | None) -> list[str]:
        """Write what a kill left unwritten, unless somebody has edited a result. Returns the edited ones."""
        paths = (self.run.path / name for name in self.run.result_files)
        self._written = _checksums({path.name: path.read_bytes() for path in paths if path.exists()})
        edited, is_current = self._compare(recorded) if recorded else self._compare_without_record()
        if edited and not self.trainer.finished:
            raise InputError(
                f"the next epoch would replace {' and '.join(edited)} in {self.run.path}, which somebody has "
                "changed since the run stopped. Move that to another folder, and resume."
            )
        if not edited and not is_current and self.trainer.between_epochs:
            self.save()
        return edited

    def _compare(self, recorded: Sequence[dict[str, str]]) -> tuple[list[str], bool]:
        """The edited files, and whether all are as the checkpoint would have them."""
        before, after = recorded
        edited = [
            name for name, own in self._written.items() if own not in (before.get(name), after.get(name))
        ]
        return edited, self._written == after

    def _compare_without_record(self) -> tuple[list[str], bool]:
        """The config can tell: its id follows from its content, and only a run gives it scores."""
        if not (config := Repository(self.run.path).read_json(CONFIG_FILE)):
            return [], False
        match config.get("extra"):
            case {"training": {"epoch": epoch}, **rest} if rest.keys() <= {"teacher"} and is_as_saved(config):
                return [], epoch == len(self.trainer.position.history) and WEIGHTS_FILE in self._written
        return [CONFIG_FILE, WEIGHTS_FILE], False

    def _render(self) -> dict[str, bytes]:
        trainer, history = self.trainer, self.trainer.position.history
        model: Any = trainer.model
        scores = {
            "epoch": len(history),
            "epochs": trainer.recipe.epochs,
            "images": len(trainer.train_set),
            "held_out": len(trainer.val_set),
            "top1": history[-1]["val_top1"],
            "top5": history[-1]["val_top5"],
        }
        files = model_files(
            model,
            class_names=trainer.train_set.images.class_names,
            preprocessing=self.preprocessing,
            extra=self.lineage | {"training": scores},
        )
        curves = plot_curves(history, model.pretrained_cfg["architecture"])
        return files | {METRICS_FILE: _table(history), CURVES_FILE: curves}


def _checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _table(history: Sequence[dict[str, float]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, history[0], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
    return text.getvalue().encode()
