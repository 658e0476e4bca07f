"""A saved model, opened to score or to predict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from lisa_models.errors import InputError
from lisa_models.loading.names import Name
from lisa_models.loading.opening import Opened, open_model
from lisa_models.models.folder import probabilities
from lisa_models.pictures.class_folders import read_evaluation_set
from lisa_models.pictures.framing import crop_note
from lisa_models.pictures.sizes import Size, batch_size_for
from lisa_models.pictures.survey import survey, survey_alongside
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.classifier import place_on_device
from lisa_models.training.inference import Scores, evaluate, predict, require_finite
from lisa_models.training.loading import Preprocessing, evaluation_dataset
from lisa_models.training.run_folder import seen_before_scoring

Guesses = list[tuple[str, float]]  # class names and probabilities, the likeliest first
Item = TypeVar("Item")
USUAL_STRIDE = 32  # of timm's own models


@dataclass(frozen=True)
class SavedClassifier:
    opened: Opened
    preprocessing: Preprocessing
    hardware: Hardware
    range_is_saved: bool

    @classmethod
    def load(
        cls,
        name: Name,
        hardware: Hardware,
        img_size: Size | None = None,
        pixel_range: Sequence[float] | None = None,
        say: Callable[[str], None] = print,
    ) -> "SavedClassifier":
        opened = open_model(name, say=say, input_size=img_size)
        preprocessing = opened.preprocessing | ({"pixel_range": pixel_range} if pixel_range else {})
        place_on_device(opened.model, preprocessing, hardware)
        return cls(opened, preprocessing, hardware, not pixel_range)

    @property
    def model(self) -> Any:
        return self.opened.model

    @property
    def is_regressor(self) -> bool:
        return self.opened.regression

    @property
    def output_names(self) -> list[str]:
        return self.opened.class_names or [str(index) for index in range(self.model.num_classes)]

    def score(
        self, data: Path, batch_size: int | None, reporter: Reporter, include_trained: bool = False
    ) -> Scores:
        self._require_one_class_per_image()
        seen = (
            frozenset()
            if include_trained
            else seen_before_scoring(self.model, self.opened.source.repository, data)
        )
        names = self.model.pretrained_cfg.get("label_names")  # without them, folders count in sorted order
        images = read_evaluation_set(data, names, self.model.num_classes, reporter.say, seen)
        survey(
            images.paths, self.preprocessing.get("pixel_range"), reporter.say, is_saved=self.range_is_saved
        )
        dataset = evaluation_dataset(images, self.preprocessing)
        scores = evaluate(self.model, dataset, batch_size or self._batch_size(), self.hardware, reporter)
        require_finite(torch.tensor(scores.loss))
        return scores

    def predict(
        self, paths: Sequence[Path], top_k: int, batch_size: int | None
    ) -> Iterator[Guesses | InputError]:
        """For each file in turn, its likeliest classes or the reason that it cannot be read."""
        names = self.output_names
        for result in self._outputs(paths, batch_size):
            if isinstance(result, InputError):
                yield result
            else:
                likeliest = probabilities(self.model, result).topk(min(top_k, len(names)))
                shares, indices = (part.tolist() for part in likeliest)
                yield [(names[i], share) for i, share in zip(indices, shares, strict=True)]

    def outputs(self, paths: Sequence[Path], batch_size: int | None) -> Iterator[list[float] | InputError]:
        """For each file, a regressor's values, or the features of a model without a classifier."""
        for result in self._outputs(paths, batch_size):
            yield result if isinstance(result, InputError) else result.tolist()

    def with_notes(
        self, results: Iterable[Item], paths: Sequence[Path], say: Callable[[str], None]
    ) -> Iterator[Item]:
        """The results for `paths`. Meanwhile, `say` is told of pictures that lose much on the way in."""
        step = getattr(self.model, "reductions", [USUAL_STRIDE])[-1]
        note = partial(crop_note, self.preprocessing, step=step)
        pixel_range = self.preprocessing.get("pixel_range")
        return survey_alongside(results, paths, pixel_range, say, is_saved=self.range_is_saved, note=note)

    def _require_one_class_per_image(self) -> None:
        """Top-1 means nothing for any other head: a single output would always score 100%."""
        for is_other, kind in (
            (not self.model.num_classes, "has no classifier"),
            (self.is_regressor, "predicts quantities"),
            (self.opened.multi_label, "gives an image several labels"),
            (self.model.num_classes == 1, "has a single output"),
        ):
            if is_other:
                raise InputError(
                    f"{self.opened.name} {kind}, and lisa eval scores the choice of one class among several. "
                    "`lisa predict --json` gives its outputs, for a measure of your own, and "
                    f"`lisa train DATA --init {self.opened.name}` gives it a classifier."
                )

    def _outputs(self, paths: Sequence[Path], batch_size: int | None) -> Iterator[torch.Tensor | InputError]:
        return predict(self.model, paths, self.preprocessing, batch_size or self._batch_size(), self.hardware)

    def _batch_size(self) -> int:
        return batch_size_for(self.preprocessing["input_size"][1:], self.hardware.device.type)
