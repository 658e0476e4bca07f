"""The classifier: built as a recipe asks, or opened to score and to predict."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch

from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize_for
from lisa_models.loading.names import Name, recorded_name, resolve
from lisa_models.loading.opening import (
    LOADING_OPTIONS,
    Opened,
    create_model,
    input_size_of,
    open_model,
    read_weights,
)
from lisa_models.models.checkpoint import load_stored
from lisa_models.models.folder import amended_options, options_of, preprocessing_of, probabilities
from lisa_models.pictures.class_folders import read_evaluation_set
from lisa_models.pictures.finding import Say
from lisa_models.pictures.framing import crop_note
from lisa_models.pictures.sizes import Size, batch_size_for
from lisa_models.pictures.survey import survey, survey_alongside
from lisa_models.runtime.hardware import Hardware, Precision
from lisa_models.runtime.progress import Reporter
from lisa_models.storage.folder_config import is_ours
from lisa_models.storage.repository import HUB_PREFIX
from lisa_models.training.inference import Scores, evaluate, predict, require_finite
from lisa_models.training.loading import Preprocessing, evaluation_dataset
from lisa_models.training.recipe import Augment, Recipe
from lisa_models.training.run_folder import seen_before_scoring

Guesses = list[tuple[str, float]]  # class names and probabilities, the likeliest first
Item = TypeVar("Item")
USUAL_STRIDE = 32  # of timm's own models
DECIDED_ELSEWHERE = {
    "num_classes": "the class folders decide it",
    "img_size": "use --img-size",
    "device": "use --device",
    "dtype": "use --precision",
    **dict.fromkeys(LOADING_OPTIONS, "use --init"),
    "features_only": "training needs a classifier",
}
_SILENT = logging.Logger("silent", logging.CRITICAL)


def build_classifier(recipe: Recipe, class_names: Sequence[str], say: Say) -> tuple[Any, Preprocessing]:
    """A fresh model, or `recipe.init` fitted to these classes and this size, and its preprocessing."""
    if clashes := sorted(recipe.model_kwargs.keys() & DECIDED_ELSEWHERE):
        raise InputError(f"{clashes[0]} cannot be a model option here: {DECIDED_ELSEWHERE[clashes[0]]}.")
    saved = init_config(recipe.init, recipe.model)
    name = recipe.model or saved.get("architecture")
    if name is None:
        raise InputError(f"{recipe.init} is not a model folder. For a file of weights, also give --model.")
    if not timm.is_model(name):
        resolve(name)  # which has the advice for a name that means nothing
        raise InputError(f"--model names an architecture. To start from this model, give --init {name}.")
    source = resolve(recipe.init) if recipe.init else None
    inherited = source.options if source and name == saved.get("architecture") else {}
    options = amended_options(name, inherited, recipe.model_kwargs)
    options |= {"num_classes": len(class_names)} | ({"img_size": recipe.img_size} if recipe.img_size else {})
    torch.manual_seed(recipe.seed)
    model = create_model(name, options)
    if source:
        say(str(load_stored(model, read_weights(source), logger=_SILENT)))
        if saved and source.kind == "transformers" and source.translation.assumed:
            say(source.translation.assumed)
        if saved.get("label_names") != list(class_names):  # a head of the right size may be for other classes
            model.reset_classifier(len(class_names))
            say(f"The head starts afresh, for the {len(class_names)} classes here.")
    preprocessing = preprocessing_of(model, saved.get("pretrained_cfg") or model.pretrained_cfg)
    preprocessing["input_size"] = input_size_of(model)
    if recipe.augment == Augment.none:
        preprocessing["crop_pct"] = 1.0  # the margin only makes up for the zoom of random crops
    elif preprocessing["crop_pct"] == 1.0:  # `init` was trained without them
        preprocessing["crop_pct"] = model.pretrained_cfg["crop_pct"]
    return model, preprocessing


def init_config(init: str | None, model: str | None) -> dict[str, Any]:
    """Empty for a file of weights, and for those that `model` brings by itself."""
    if not init or init == published_weights(model) or (source := resolve(init)).kind == "file":
        return {}
    if source.kind == "transformers" or (source.kind == "registered" and source.is_ours):  # a publisher's
        teacher = {"name": recorded_name(init), "license": source.config["pretrained_cfg"].get("license")}
        return source.config | {"extra": {"teacher": teacher}}
    return source.config


def published_weights(name: str | None) -> str | None:
    """Where one of our models finds its publisher's weights, if it has any."""
    settings = timm.get_pretrained_cfg(name) if name and timm.is_model(name) and is_ours(name) else None
    return HUB_PREFIX + settings.hf_hub_id if settings and settings.hf_hub_id else None


def layout_of(model: Any, recipe: Recipe) -> dict[str, Any]:
    """`create_model`'s arguments, for a run that resumes. timm's own record lacks drop rates and sizes."""
    options = recipe.model_kwargs | {"img_size": input_size_of(model)[1:]} | options_of(model)
    return {"name": model.pretrained_cfg["architecture"], "options": options}


@torch.no_grad()
def place_on_device(model: Any, preprocessing: Preprocessing, hardware: Hardware) -> None:
    """Move the model and try one image, so that what cannot work fails before any real work is done."""
    model.to(hardware.device).eval()
    try:
        with hardware.autocast():
            logits = model(torch.zeros(1, *preprocessing["input_size"], device=hardware.device))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"the model cannot run on {hardware.device}: {error}") from None
    if logits.shape != (1, model.num_classes or model.head_hidden_size):
        raise InputError(
            "the model gives features, not one score per class. It needs a head and a global_pool."
        )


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
        if opened.regression and hardware.asked_precision == Precision.auto and hardware.device.type == "cpu":
            hardware = replace(hardware, asked_precision=Precision.fp32)  # a quantity's digits are the result
        (model,), _ = optimize_for(hardware, opened.model)
        return cls(replace(opened, model=model), preprocessing, hardware, not pixel_range)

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
        place = self.opened.source.repository
        seen = frozenset() if include_trained else seen_before_scoring(self.model, place, data)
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
