"""Scoring a classifier, and predicting with a saved one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize_for
from lisa_models.loading.names import Name
from lisa_models.loading.opening import open_model
from lisa_models.models.folder import probabilities
from lisa_models.pictures.class_folders import LabelledImages, read_evaluation_set
from lisa_models.pictures.framing import Preprocessing, crop_note
from lisa_models.pictures.picture import check_channels
from lisa_models.pictures.sizes import Size, batch_size_for
from lisa_models.pictures.survey import survey, survey_alongside
from lisa_models.runtime.hardware import Hardware, Precision
from lisa_models.runtime.progress import Reporter
from lisa_models.training.loading import ImageDataset, evaluation_dataset, ordered_draws
from lisa_models.training.run_folder import seen_before_scoring

USUAL_STRIDE = 32  # of timm's own models


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    top1: float


@dataclass(frozen=True)
class Scores:
    """Accuracies are percentages. The loss is the mean cross-entropy, without label smoothing."""

    images: int
    loss: float
    top1: float
    top5: float
    classes: list[ClassScore]


@torch.no_grad()
def evaluate(
    model: nn.Module, dataset: ImageDataset, batch_size: int, hardware: Hardware, reporter: Reporter
) -> Scores:
    """The processes share the images. None is repeated to even out the shares."""
    model.eval()
    names = dataset.images.class_names
    draws = ordered_draws(range(hardware.rank, len(dataset), hardware.world_size), batch_size)
    if dataset.is_cached:  # little is left to do, and workers would start afresh after every epoch
        hardware = replace(hardware, workers=0)
    totals = torch.zeros(len(names), 4, dtype=torch.float64)  # on the CPU, as MPS has no float64
    for images, labels in reporter.track(dataset.batches(draws, hardware), "Scoring", len(draws)):
        logits = _logits(model, images, hardware)
        hits = logits.topk(min(5, len(names))).indices == labels[:, None]
        losses = F.cross_entropy(logits, labels, reduction="none")
        per_image = torch.stack([torch.ones_like(losses), losses, hits[:, 0], hits.any(1)], dim=1)
        totals.index_add_(0, labels.cpu(), per_image.cpu().double())
    if hardware.world_size > 1:
        totals = hardware.sum(totals.to(hardware.device))
    count, loss, top1, top5 = totals.sum(0).tolist()
    classes = [
        ClassScore(name, int(seen), 100 * right / seen)
        for name, (seen, _, right, _) in zip(names, totals.tolist(), strict=True)
        if seen
    ]
    return Scores(int(count), loss / count, 100 * top1 / count, 100 * top5 / count, classes)


class SavedClassifier:
    """A model as `lisa eval` and `lisa predict` run it. The options default to the model's own."""

    def __init__(
        self,
        name: Name,
        hardware: Hardware,
        reporter: Reporter,
        img_size: Size | None = None,
        pixel_range: Sequence[float] | None = None,
        batch_size: int | None = None,
    ) -> None:
        opened = open_model(name, say=reporter.say, input_size=img_size)
        self.preprocessing = opened.preprocessing
        self.pixel_range = pixel_range or self.preprocessing.get("pixel_range")
        self.preprocessing["pixel_range"], self.is_range_saved = self.pixel_range, not pixel_range
        place_on_device(opened.model, self.preprocessing, hardware)
        if opened.regression and hardware.asked_precision == Precision.auto and hardware.device.type == "cpu":
            hardware = replace(hardware, asked_precision=Precision.fp32)  # a quantity's digits are the result
        (self.model,), _ = optimize_for(hardware, opened.model)
        self.opened, self.hardware, self.reporter = replace(opened, model=self.model), hardware, reporter
        self.output_names = opened.class_names or [str(index) for index in range(self.model.num_classes)]
        size = self.preprocessing["input_size"][1:]
        self.batch_size = batch_size or batch_size_for(size, hardware.device.type)

    def score(self, data: Path, include_trained: bool) -> Scores:
        self._require_one_class_per_image()
        model, say, place = self.model, self.reporter.say, self.opened.source.repository
        seen = frozenset() if include_trained else seen_before_scoring(model, place, data)
        names = model.pretrained_cfg.get("label_names")  # without them, folders count in sorted order
        images = read_evaluation_set(data, names, model.num_classes, say, seen)
        survey(images.paths, self.pixel_range, say, is_saved=self.is_range_saved)
        dataset = evaluation_dataset(images, self.preprocessing)
        scores = evaluate(model, dataset, self.batch_size, self.hardware, self.reporter)
        require_finite(torch.tensor(scores.loss))
        return scores

    def predict(self, paths: Sequence[Path]) -> Iterator[Tensor | InputError]:
        """For each file in turn, the model's output or the reason that it has none.

        Meanwhile, the reporter is told of pictures that lose much on the way in.
        """
        step = getattr(self.model, "reductions", [USUAL_STRIDE])[-1]
        note, say = partial(crop_note, self.preprocessing, step=step), self.reporter.say
        return survey_alongside(
            self._outputs(paths), paths, self.pixel_range, say, is_saved=self.is_range_saved, note=note
        )

    def likeliest(self, logits: Tensor, count: int) -> list[tuple[str, float]]:
        """Class names and their probabilities."""
        shares, indices = probabilities(self.model, logits).topk(min(count, len(logits)))
        return [(self.output_names[i], share) for i, share in zip(indices, shares.tolist(), strict=True)]

    @torch.no_grad()
    def _outputs(self, paths: Sequence[Path]) -> Iterator[Tensor | InputError]:
        dataset = evaluation_dataset(LabelledImages.unlabelled(paths), self.preprocessing)
        draws = ordered_draws(range(len(paths)), self.batch_size)
        for images, _, failures in dataset.partial_batches(draws, self.hardware):
            logits = _logits(self.model, images, self.hardware) if len(images) else images
            require_finite(logits)
            rows = iter(logits.cpu())
            yield from (failure or next(rows) for failure in failures)

    def _require_one_class_per_image(self) -> None:
        """Top-1 means nothing for any other head: a single output would always score 100%."""
        for is_other, kind in (
            (not self.model.num_classes, "has no classifier"),
            (self.opened.regression, "predicts quantities"),
            (self.opened.multi_label, "gives an image several labels"),
            (self.model.num_classes == 1, "has a single output"),
        ):
            if is_other:
                raise InputError(
                    f"{self.opened.name} {kind}, and lisa eval scores the choice of one class among several. "
                    "`lisa predict --json` gives its outputs, for a measure of your own, and "
                    f"`lisa train DATA --init {self.opened.name}` gives it a classifier."
                )


@torch.no_grad()
def place_on_device(model: Any, preprocessing: Preprocessing, hardware: Hardware) -> None:
    """Move the model and try one image, so that what cannot work fails before any real work is done."""
    check_channels(preprocessing["input_size"][0])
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


def require_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise InputError("the model's output is not finite. Try --precision fp32, or check its weights.")


def _logits(model: nn.Module, images: Tensor, hardware: Hardware) -> Tensor:
    with hardware.autocast():
        return model(images).float()
