"""`lisa compare`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import (
    PICTURES_HELP,
    AsJson,
    Blocks,
    Device,
    OwnScale,
    PixelRange,
    PrecisionChoice,
    TeacherName,
    Tolerance,
    Workers,
    parse_attention_options,
    parse_blocks,
    parse_pixel_range,
    parse_sizes,
)
from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines, printable
from lisa_models.runtime.settings import Precision


def command(
    teacher: TeacherName,
    folder: Annotated[
        str,
        typer.Argument(
            help="The --output of lisa linearize, or `landmark` for the teacher under landmark attention."
        ),
    ],
    images: Annotated[Path, typer.Argument(help=PICTURES_HELP)],
    img_size: Annotated[
        list[str] | None,
        typer.Option(
            help="Input sizes in pixels, such as 224,448 or 336x448, or `own` for each picture's own.",
            metavar="N|HxW|own[,...]",
            show_default="own; and those fitted and a larger one, or the teacher's and two large ones",
        ),
    ] = None,
    max_images: Annotated[
        int | None, typer.Option(min=1, help="Images at each size.", show_default="fewer at larger sizes")
    ] = None,
    max_patches: Annotated[
        int | None,
        typer.Option(min=1, help="At its own size, shrink a picture of more patches.", show_default="16,384"),
    ] = None,
    timing: Annotated[bool, typer.Option(help="Time both models, which takes further passes.")] = True,
    tolerance: Tolerance = None,
    model_kwargs: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of landmark attention, such as exact_below=0."),
    ] = None,
    blocks: Blocks = None,
    own_scale: OwnScale = False,
    pixel_range: PixelRange = None,
    labelled: Annotated[
        Path | None,
        typer.Option(
            help="Also score top-1 by nearest class mean on these class folders, laid out as for lisa train."
        ),
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Draw the worst pictures, and where they differ, in this new PNG.")
    ] = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Measure how like its teacher a linear model is, and how much faster."""
    from lisa_models.compare.comparison import Comparison, RowSize, open_pair
    from lisa_models.pictures.batches import Loader, find_pictures
    from lisa_models.runtime.hardware import choose_hardware
    from lisa_models.runtime.progress import Reporter

    if picture and (picture.exists() or not picture.parent.is_dir()):
        raise InputError(f"--picture needs a new file in a folder that exists, not {picture}.")
    words = ",".join(img_size or []).replace(",", " ").split()
    sizes = parse_sizes([word for word in words if word != "own"])
    options, ends = parse_attention_options(model_kwargs, tolerance), parse_pixel_range(pixel_range)
    hardware = choose_hardware(device, precision, workers)
    with Reporter() as reporter:
        paths = find_pictures(images, reporter.say)
        pair = open_pair(teacher, folder, options, parse_blocks(blocks), reporter.say)
        loader = Loader(pair.preprocessing, own_scale, hardware, reporter, ends)
        comparison = Comparison(pair, loader, images, max_images, max_patches, timing)
        rows: list[RowSize] = [*sizes, "own"] if "own" in words else [*sizes]
        report = comparison.run(paths, rows, labelled, picture, hardware)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_lines(*report.text(printable(images)).split("\n"))
