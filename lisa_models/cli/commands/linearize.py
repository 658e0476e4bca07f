"""`lisa linearize`."""

from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import Device, PrecisionChoice, Workers, parse_model_kwargs, recipe_option
from lisa_models.cli.teacher_options import Pictures, TeacherName, parse_sizes
from lisa_models.convert.plan import Plan
from lisa_models.layers.factory import ATTENTIONS
from lisa_models.training.hardware import Precision, choose_hardware


def command(
    teacher: TeacherName,
    images: Pictures,
    output: Annotated[
        Path | None,
        typer.Option(help="Where the model and its report go.", show_default="a new folder in runs/"),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the conversion in --output, up to --minutes in all.")
    ] = False,
    img_size: Annotated[
        list[str] | None,
        recipe_option(
            "Input side in pixels. One size is mixed with 2 and 3 times itself; several, such as 224,448, "
            "are fitted equally.",
            "the teacher's",
            metavar="N[,N]",
        ),
    ] = None,
    minutes: Annotated[float | None, recipe_option("Time to spend on fitting.", Plan.minutes)] = None,
    attention: Annotated[
        str | None, recipe_option(f"One of {', '.join(ATTENTIONS)}.", Plan.attention)
    ] = None,
    model_kwargs: Annotated[
        list[str] | None,
        recipe_option(
            "An attention option, such as truncation=5. Repeat for more.", "none", metavar="KEY=VALUE"
        ),
    ] = None,
    batch_size: Annotated[
        int | None, recipe_option("Images per step at the smallest size.", "by size and device", min=1)
    ] = None,
    lr: Annotated[float | None, recipe_option("Peak learning rate of the end-to-end stage.", Plan.lr)] = None,
    val_share: Annotated[
        float | None, recipe_option("The share held out, up to 256 images.", Plan.val_share)
    ] = None,
    seed: Annotated[
        int | None, recipe_option("Seeds the views and the held-out share.", Plan.seed, min=0, max=2**32 - 1)
    ] = None,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Turn a pretrained ViT into a LiSA model, with unlabelled pictures."""
    from lisa_models.convert.conversion_folder import PICTURE_FILE, REPORT_FILE, ConversionFolder
    from lisa_models.convert.convert import convert
    from lisa_models.training.progress import Reporter

    given = {
        "teacher": teacher,
        "images": str(images.resolve()),
        "img_size": parse_sizes(img_size) or None,
        "minutes": minutes,
        "attention": attention,
        "model_kwargs": parse_model_kwargs(model_kwargs) if model_kwargs else None,
        "batch_size": batch_size,
        "lr": lr,
        "val_share": val_share,
        "seed": seed,
    }
    options = {name: value for name, value in given.items() if value is not None}
    hardware = choose_hardware(device, precision, workers)
    run = ConversionFolder(output or ConversionFolder.numbered(Path("runs", "converted"), resume).path)
    with Reporter() as reporter, run.claim(resume):
        comparison = convert(options, run, hardware, reporter)
    print(typer.format_filename(comparison.text("held-out images")))
    print(typer.format_filename(f"The model, {REPORT_FILE} and {PICTURE_FILE} are in {run.path}"))
    print("The teacher's licence goes with the model.")
