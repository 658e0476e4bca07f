"""`lisa compare`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import AsJson, Device, PrecisionChoice, Workers
from lisa_models.cli.teacher_options import Pictures, TeacherName, parse_sizes
from lisa_models.errors import InputError
from lisa_models.training.hardware import Precision, choose_hardware


def command(
    teacher: TeacherName,
    folder: Annotated[Path, typer.Argument(help="The --output of lisa linearize.")],
    images: Pictures,
    img_size: Annotated[
        list[str] | None,
        typer.Option(
            help="Input sides in pixels.", metavar="N[,N]", show_default="those fitted, and a larger one"
        ),
    ] = None,
    max_images: Annotated[
        int | None, typer.Option(min=1, help="Images at each size.", show_default="fewer at larger sizes")
    ] = None,
    labelled: Annotated[
        Path | None,
        typer.Option(
            help="Also score top-1 by nearest class mean on these class folders, laid out as for lisa train."
        ),
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Draw both models' patch features in this new PNG.")
    ] = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Measure how like its teacher a converted model is, and how much faster."""
    from lisa_models.convert.class_means import read_labelled, score_by_class_means
    from lisa_models.convert.comparison import (
        compare_models,
        images_at,
        open_student,
        report_sizes,
    )
    from lisa_models.convert.feature_picture import draw_features
    from lisa_models.convert.pictures import find_pictures, readable_sample
    from lisa_models.convert.plan import check_sizes
    from lisa_models.convert.teacher import load_teacher
    from lisa_models.training.progress import Reporter

    if picture and (picture.exists() or not picture.parent.is_dir()):
        raise InputError(f"--picture needs a new file in a folder that exists, not {picture}.")
    sizes, paths = parse_sizes(img_size), find_pictures(images)
    hardware = choose_hardware(device, precision, workers)
    with Reporter() as reporter:
        splits = read_labelled(labelled, reporter) if labelled else None
        original = load_teacher(teacher, reporter.say)
        student, fitted = open_student(folder, original, reporter)
        sizes = sizes or report_sizes(fitted)
        check_sizes(sizes, student.patch_size)
        paths = readable_sample(paths, max_images or images_at(sizes[0], student.patch_size), 0, reporter.say)
        if not paths:
            raise InputError(f"{images} holds no readable images. Name a folder that holds some.")
        original.model.to(hardware.device)
        student.to(hardware.device)
        comparison = compare_models(original, student, paths, sizes, max_images, hardware, reporter)
        scores = splits and score_by_class_means(original, student, splits, sizes[0], hardware, reporter)
        if picture:
            draw_features(original, student, paths, sizes, hardware, picture)
    if as_json:
        print(json.dumps(asdict(comparison) | {"class_means": asdict(scores) if scores else None}, indent=2))
        return
    print(typer.format_filename(comparison.text(str(images))))
    if scores:
        print(scores.text())
