"""`lisa train`."""

import shlex
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import (
    SIZE_HELP,
    Device,
    PixelRange,
    PrecisionChoice,
    Workers,
    parse_image_size,
    parse_model_kwargs,
    parse_pixel_range,
    recipe_option,
)
from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines
from lisa_models.runtime.settings import Precision
from lisa_models.training.recipe import CONVERTED_LR, DEFAULT_MODEL, FINE_TUNING_LR, Augment, Recipe


def command(
    context: typer.Context,
    data: Annotated[
        Path | None,
        typer.Argument(help="Holds train/ and val/ with a folder per class, or class folders alone."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="Where the model and its metrics go.", show_default="a new folder in runs/"),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --output, if any.")] = False,
    demo: Annotated[bool, typer.Option("--demo", help="Train a small model on packaged images.")] = False,
    model: Annotated[
        str | None, recipe_option("A name from lisa list, or any timm model as a baseline.", DEFAULT_MODEL)
    ] = None,
    model_kwargs: Annotated[
        list[str] | None,
        recipe_option("A model option, such as truncation=5. Repeat for more.", "none", metavar="KEY=VALUE"),
    ] = None,
    init: Annotated[
        str | None,
        recipe_option(
            "Fine-tune this model, by its folder or any name, or this file of weights for --model.", "none"
        ),
    ] = None,
    img_size: Annotated[str | None, recipe_option(f"{SIZE_HELP}.", "the model's", metavar="N|HxW")] = None,
    epochs: Annotated[int | None, recipe_option("Passes over the images.", Recipe.epochs, min=1)] = None,
    batch_size: Annotated[
        int | None,
        recipe_option(
            "Images per step, over all processes.", f"{Recipe.batch_size}, in pieces if they are large", min=1
        ),
    ] = None,
    lr: Annotated[
        float | None,
        recipe_option(
            "Peak learning rate.",
            f"{Recipe.lr}; {FINE_TUNING_LR} with --init; {CONVERTED_LR} from a converted ViT",
        ),
    ] = None,
    weight_decay: Annotated[float | None, recipe_option("AdamW's weight decay.", Recipe.weight_decay)] = None,
    augment: Annotated[
        Augment | None,
        recipe_option("light crops and flips; strong also distorts and erases.", Recipe.augment),
    ] = None,
    flip: Annotated[
        bool | None, recipe_option("Whether augmentation mirrors images.", "flip", "--flip/--no-flip")
    ] = None,
    val_share: Annotated[
        float | None, recipe_option("The share held out when there is no val/.", Recipe.val_share)
    ] = None,
    seed: Annotated[
        int | None,
        recipe_option(
            "Seeds the weights, the batches and the held-out share.", Recipe.seed, min=0, max=2**32 - 1
        ),
    ] = None,
    pixel_range: PixelRange = None,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Train an image classifier on folders of images."""
    from lisa_models.loading.names import absolute_name
    from lisa_models.runtime.hardware import join_processes
    from lisa_models.runtime.progress import Reporter
    from lisa_models.training import demo as demo_run
    from lisa_models.training.run_folder import TrainingFolder
    from lisa_models.training.train import train

    if demo and data:
        raise InputError(f"--demo brings its own images. Leave out either --demo or {data}.")
    if not (data or demo or (resume and output)):
        raise InputError(
            "name a folder of images, or a run with --resume --output, or try `lisa train --demo`."
        )
    # Each field of a recipe is a parameter above, of the same name.
    given = {field.name: context.params[field.name] for field in fields(Recipe)} | {
        "data": data and str(data.resolve()),
        "model_kwargs": parse_model_kwargs(model_kwargs) if model_kwargs else None,
        "init": init and absolute_name(init),
        "img_size": parse_image_size(img_size),
        "augment": augment and augment.value,
        "pixel_range": parse_pixel_range(pixel_range),
    }
    options = {name: value for name, value in given.items() if value is not None}

    with ExitStack() as stack:
        hardware = stack.enter_context(join_processes(device, precision, workers))
        reporter = stack.enter_context(Reporter(quiet=not hardware.is_primary))
        default_output = Path("runs", data.resolve().name if data else "demo")
        run = TrainingFolder(
            output or hardware.on_primary(lambda: TrainingFolder.numbered(default_output, resume).path)
        )
        hardware.on_primary(lambda: stack.enter_context(run.claim(resume)))
        last = (demo_run.train_demo if demo else train)(options, run, hardware, reporter)
    if hardware.is_primary:
        print_lines(f"Top-1 on held-out images: {last['val_top1']:.1f}%")
        print_lines(f"The model, metrics.csv and curves.png are in {run.path}")
        images = "IMAGES"
        if demo:
            print_lines(f"A sheet of predictions is in {run.path / demo_run.SHEET_FILE}")
            images = str(run.path / demo_run.DATA_FOLDER / "val/sneaker/000.png")
        print_lines("Next: " + shlex.join(["lisa", "predict", str(run.path), images]))
