"""`lisa predict`."""

import json
from pathlib import Path
from typing import Annotated, Any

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
    parse_pixel_range,
)
from lisa_models.errors import InputError
from lisa_models.training.hardware import Precision, choose_hardware


def command(
    model: SavedModel,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders to search at any depth.")],
    top_k: Annotated[int, typer.Option(min=1, help="Classes to show for each image.")] = 3,
    img_size: ImageSize = None,
    batch_size: BatchSize = 64,
    pixel_range: PixelRange = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Name the likeliest classes of each image, or give its features if the model has no classifier."""
    from lisa_models.pictures.finding import gather_images
    from lisa_models.pictures.survey import survey
    from lisa_models.training.progress import Reporter
    from lisa_models.training.saved_classifier import SavedClassifier

    hardware, reporter = choose_hardware(device, precision, workers), Reporter()
    classifier = SavedClassifier.load(model, hardware, img_size, parse_pixel_range(pixel_range))
    paths = gather_images(images, reporter.say)
    survey(paths, classifier.preprocessing.get("pixel_range"), reporter.say)
    has_classes = classifier.model.num_classes > 0
    answers = (
        classifier.predict(paths, top_k, batch_size)
        if has_classes
        else classifier.features(paths, batch_size)
    )
    with reporter:
        results: list[Any] = list(reporter.track(answers, "Predicting", len(paths)))
    if not has_classes:
        reporter.say(f"{model} has no classifier, so these are features. `lisa train --init` adds one.")

    records: list[dict] = []
    for path, guesses in zip(paths, results, strict=True):
        if isinstance(guesses, InputError):
            reporter.say(f"error: {guesses}")
            records.append({"path": str(path), "error": str(guesses)})
        elif not has_classes:
            records.append({"path": str(path), "features": guesses})
            if not as_json:
                print(typer.format_filename(f"{path}: {' '.join(f'{value:.4g}' for value in guesses)}"))
        elif as_json:
            classes = [{"class": name, "probability": probability} for name, probability in guesses]
            records.append({"path": str(path), "predictions": classes})
        else:
            listed = ", ".join(f"{name} {probability:.1%}" for name, probability in guesses)
            print(typer.format_filename(f"{path}: {listed}"))  # names need not be valid Unicode
    if as_json:
        print(json.dumps(records, indent=2))
    if any("error" in record for record in records):
        raise typer.Exit(1)
