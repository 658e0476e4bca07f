"""`lisa predict`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lisa_models.cli.options import (
    AsJson,
    BatchSize,
    Device,
    ImageSize,
    PixelRange,
    PrecisionChoice,
    SavedModel,
    Workers,
    parse_image_size,
    parse_pixel_range,
)
from lisa_models.cli.results import Result, print_results
from lisa_models.errors import InputError
from lisa_models.training.hardware import Precision, choose_hardware
from lisa_models.training.progress import Reporter

if TYPE_CHECKING:
    from lisa_models.training.saved_classifier import SavedClassifier


def command(
    model: SavedModel,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders to search at any depth.")],
    top_k: Annotated[int, typer.Option(min=1, help="Classes to show for each image.")] = 3,
    img_size: ImageSize = None,
    batch_size: BatchSize = None,
    pixel_range: PixelRange = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Name the likeliest classes of each image, or give its features if the model has no classifier."""
    from lisa_models.pictures.finding import gather_images
    from lisa_models.training.saved_classifier import SavedClassifier

    hardware, reporter = choose_hardware(device, precision, workers), Reporter()
    classifier = SavedClassifier.load(
        model, hardware, parse_image_size(img_size), parse_pixel_range(pixel_range)
    )
    paths = gather_images(images, reporter.say)
    results = _results(classifier, paths, top_k, batch_size)
    failures = print_results(paths, classifier.with_notes(results, paths, reporter.say), as_json, reporter)
    if not classifier.model.num_classes:
        reporter.say(
            f"{model} has no classifier, so these are features, pooled over the crop that --img-size HxW "
            "sets. `lisa features` saves every patch's, and `lisa train --init` adds a classifier."
        )
    if failures:
        raise typer.Exit(1)


def _results(
    classifier: "SavedClassifier", paths: Sequence[Path], top_k: int, batch_size: int | None
) -> Iterator[Result | InputError]:
    if classifier.model.num_classes:
        for guesses in classifier.predict(paths, top_k, batch_size):
            yield guesses if isinstance(guesses, InputError) else _classes(guesses)
    else:
        for values in classifier.features(paths, batch_size):
            yield values if isinstance(values, InputError) else _features(values)


def _classes(guesses: list[tuple[str, float]]) -> Result:
    return Result(
        ", ".join(f"{name} {probability:.1%}" for name, probability in guesses),
        {"predictions": [{"class": name, "probability": probability} for name, probability in guesses]},
    )


def _features(values: list[float]) -> Result:
    return Result(" ".join(f"{value:.4g}" for value in values), {"features": values})
