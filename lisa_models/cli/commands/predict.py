"""`lisa predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lisa_models.cli.options import (
    MODEL_HELP,
    AsJson,
    BatchSize,
    Device,
    ImageSize,
    PixelRange,
    PrecisionChoice,
    Workers,
    parse_image_size,
    parse_pixel_range,
)
from lisa_models.errors import InputError
from lisa_models.pictures.sizes import sides
from lisa_models.runtime.printing import Result, print_results
from lisa_models.runtime.settings import Precision

if TYPE_CHECKING:
    from torch import Tensor

    from lisa_models.training.inference import SavedClassifier

DENSE = "Segmentors and detectors"


def command(
    model: Annotated[str, typer.Argument(help=f"{MODEL_HELP}; or a run of mmseg or mmdet.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders to search at any depth.")],
    top_k: Annotated[int, typer.Option(min=1, help="Classes to show for each image.")] = 3,
    img_size: ImageSize = None,
    batch_size: BatchSize = None,
    pixel_range: PixelRange = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
    output: Annotated[
        Path | None, typer.Option(help="A folder for drawn pictures, and masks.", rich_help_panel=DENSE)
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what is drawn there.", rich_help_panel=DENSE)
    ] = False,
    min_score: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="Leave out less likely objects.", show_default="0.3", rich_help_panel=DENSE
        ),
    ] = None,
    max_objects: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most objects in one picture.", show_default="up to 5,000", rich_help_panel=DENSE
        ),
    ] = None,
) -> None:
    """Name each image's likeliest classes; or, with a segmentor or detector, draw its mask or boxes."""
    from lisa_models.loading.names import resolve
    from lisa_models.pictures.finding import gather_images
    from lisa_models.runtime.hardware import choose_hardware
    from lisa_models.runtime.progress import Reporter
    from lisa_models.storage.mm_runs import require_toolboxes

    hardware, reporter = choose_hardware(device, precision, workers), Reporter()
    size, value_range = parse_image_size(img_size), parse_pixel_range(pixel_range)
    source = resolve(model)
    if source.run:
        require_toolboxes(model)
        from lisa_models.cli.predict_run import Request, predict_with_run

        both = None if size is None else sides(size)
        request = Request(
            source.run, images, output, overwrite, min_score, max_objects, both, value_range, as_json
        )
        failures = predict_with_run(request, hardware, reporter)
    else:
        from lisa_models.training.inference import SavedClassifier

        classifier = SavedClassifier(source, hardware, reporter, size, value_range, batch_size)
        if output or max_objects or min_score is not None:
            raise InputError(
                f"--output, --min-score and --max-objects are for a segmentor or a detector, and {model} is "
                "neither. Leave them out; `lisa features` and `lisa show` draw what it sees."
            )
        paths = gather_images(images, reporter.say)
        results = (_result(classifier, each, top_k) for each in classifier.predict(paths))
        failures = print_results(paths, results, as_json, reporter)
        if not classifier.model.num_classes:
            reporter.say(
                f"{model} has no classifier, so these are features, pooled over the crop that --img-size HxW "
                "sets. `lisa features` saves every patch's, and `lisa train --init` adds a classifier."
            )
    if failures:
        raise typer.Exit(1)


def _result(classifier: "SavedClassifier", output: "Tensor | InputError", top_k: int) -> Result | InputError:
    if isinstance(output, InputError):
        return output
    if classifier.opened.regression:
        named = list(zip(classifier.output_names, output.tolist(), strict=True))
        text = ", ".join(f"{name} {value:.6g}" for name, value in named)
        return Result(text, {"values": [{"name": name, "value": value} for name, value in named]})
    if classifier.model.num_classes:
        named = classifier.likeliest(output, top_k)
        text = ", ".join(f"{name} {share:.1%}" for name, share in named)
        return Result(text, {"predictions": [{"class": name, "probability": share} for name, share in named]})
    return Result(" ".join(f"{value:.4g}" for value in output.tolist()), {"features": output.tolist()})
