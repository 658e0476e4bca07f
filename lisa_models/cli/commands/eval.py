"""`lisa eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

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
from lisa_models.runtime.printing import print_lines
from lisa_models.runtime.settings import Precision


def command(
    model: SavedModel,
    data: Annotated[Path, typer.Argument(help="Holds a folder per class, or a val/ that does.")],
    img_size: ImageSize = None,
    batch_size: BatchSize = None,
    pixel_range: PixelRange = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also score the images that the model was trained on.")
    ] = False,
) -> None:
    """Score a saved model on labelled images."""
    from lisa_models.runtime.hardware import choose_hardware
    from lisa_models.runtime.progress import Reporter
    from lisa_models.training.inference import SavedClassifier

    hardware = choose_hardware(device, precision, workers)
    size, value_range = parse_image_size(img_size), parse_pixel_range(pixel_range)
    with Reporter() as reporter:
        classifier = SavedClassifier(model, hardware, reporter, size, value_range, batch_size)
        scores = classifier.score(data, include_trained)
    if as_json:
        print(json.dumps(asdict(scores), indent=2))
        return
    rows = (f"{row.top1:5.1f}%  {row.images:7,}  {row.name}" for row in scores.classes)
    top5 = f", top-5 {scores.top5:.1f}%" * (classifier.model.num_classes > 5)  # or no model could miss
    total = f"{scores.images:,} images: top-1 {scores.top1:.1f}%{top5}, loss {scores.loss:.3f}"
    print_lines(" top-1   images  class", *rows, "", total)
