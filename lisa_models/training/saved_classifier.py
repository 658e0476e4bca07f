"""A saved model, opened to score or to predict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, preprocessing_of, probabilities
from lisa_models.models.repository import repository_of
from lisa_models.pictures.sizes import Size, batch_size_for
from lisa_models.pictures.survey import Glance, survey, survey_alongside, warn_of
from lisa_models.training.class_folders import held_out_by, read_evaluation_set
from lisa_models.training.classifier import place_on_device
from lisa_models.training.framing import crop_note
from lisa_models.training.hardware import Hardware
from lisa_models.training.inference import Scores, evaluate, predict, require_finite
from lisa_models.training.loading import Preprocessing, evaluation_dataset
from lisa_models.training.progress import Reporter
from lisa_models.training.run_folder import RunFolder

Guesses = list[tuple[str, float]]  # class names and probabilities, the likeliest first
Item = TypeVar("Item")
USUAL_STRIDE = 32  # of timm's own models


@dataclass(frozen=True)
class SavedClassifier:
    folder: Path
    model: Any
    preprocessing: Preprocessing
    class_names: list[str] | None
    hardware: Hardware

    @classmethod
    def load(
        cls,
        folder: Path,
        hardware: Hardware,
        img_size: Size | None = None,
        pixel_range: Sequence[float] | None = None,
    ) -> "SavedClassifier":
        model = load_model_folder(folder, **({"img_size": img_size} if img_size else {}))
        preprocessing = preprocessing_of(model, model.pretrained_cfg)
        if pixel_range:
            preprocessing["pixel_range"] = pixel_range
        place_on_device(model, preprocessing, hardware)
        return cls(folder, model, preprocessing, model.pretrained_cfg.get("label_names"), hardware)

    def score(self, data: Path, batch_size: int | None, reporter: Reporter) -> Scores:
        if not self.model.num_classes:
            raise InputError(
                f"{self.folder} has no classifier. `lisa train DATA --init {self.folder}` adds one."
            )
        place = repository_of(self.folder).location  # a run's settings are never on the Hub
        if isinstance(place, Path) and (images := held_out_by(RunFolder(place), data, reporter.say)):
            reporter.say(f"The model was trained on {data}, so only the held-out images are scored.")
        else:
            images = read_evaluation_set(data, self.class_names, self.model.num_classes, reporter.say)
        if self.model.pretrained_cfg.get("multi_label"):
            reporter.say(
                "Warning: this model gives several labels to an image, and is scored as if it gave one."
            )
        survey(images.paths, self.preprocessing.get("pixel_range"), reporter.say)
        dataset = evaluation_dataset(images, self.preprocessing)
        scores = evaluate(self.model, dataset, batch_size or self._batch_size(), self.hardware, reporter)
        require_finite(torch.tensor(scores.loss))
        return scores

    def predict(
        self, paths: Sequence[Path], top_k: int, batch_size: int | None
    ) -> Iterator[Guesses | InputError]:
        """For each file in turn, its likeliest classes or the reason that it cannot be read."""
        names = self.class_names or [str(index) for index in range(self.model.num_classes)]
        for result in self._outputs(paths, batch_size):
            if isinstance(result, InputError):
                yield result
            else:
                likeliest = probabilities(self.model, result).topk(min(top_k, len(names)))
                shares, indices = (part.tolist() for part in likeliest)
                yield [(names[i], share) for i, share in zip(indices, shares, strict=True)]

    def features(self, paths: Sequence[Path], batch_size: int | None) -> Iterator[list[float] | InputError]:
        """What a model without a classifier gives for each file."""
        for result in self._outputs(paths, batch_size):
            yield result if isinstance(result, InputError) else result.tolist()

    def with_notes(
        self, results: Iterable[Item], paths: Sequence[Path], say: Callable[[str], None]
    ) -> Iterator[Item]:
        """The results for `paths`. Meanwhile, `say` is told of pictures that lose much on the way in."""

        def conclude(glances: list[Glance]) -> None:
            warn_of(glances, self.preprocessing.get("pixel_range"), say)
            step = getattr(self.model, "reductions", [USUAL_STRIDE])[-1]
            if note := crop_note(self.preprocessing, glances, step):
                say(note)

        return survey_alongside(results, paths, conclude)

    def _outputs(self, paths: Sequence[Path], batch_size: int | None) -> Iterator[torch.Tensor | InputError]:
        return predict(self.model, paths, self.preprocessing, batch_size or self._batch_size(), self.hardware)

    def _batch_size(self) -> int:
        return batch_size_for(self.preprocessing["input_size"][1:], self.hardware.device.type)
