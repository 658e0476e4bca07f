"""`lisa linearize`."""

from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import (
    PICTURES_HELP,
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
    recipe_option,
)
from lisa_models.convert.plan import GENTLE_LR, Plan
from lisa_models.runtime.printing import print_lines
from lisa_models.runtime.settings import Precision


def command(
    teacher: TeacherName,
    images: Annotated[Path | None, typer.Argument(help=f"{PICTURES_HELP} --minutes 0 needs none.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="Where the model and its report go.", show_default="a new folder in runs/"),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the conversion in --output, up to its budget in all.")
    ] = False,
    img_size: Annotated[
        list[str] | None,
        recipe_option(
            "Input size in pixels. One size is mixed with 2 and 3 times itself, or in a pyramid with 512 and "
            "800x1344; several, such as 224,336x448, are fitted equally.",
            "the teacher's",
            metavar="N|HxW[,...]",
        ),
    ] = None,
    minutes: Annotated[
        float | None, recipe_option("Time to spend on fitting. Landmark attention allows 0.", Plan.minutes)
    ] = None,
    steps: Annotated[
        int | None,
        recipe_option(
            "Steps for each block, then as many end to end. Unlike --minutes, it repeats exactly.",
            "none",
            min=1,
        ),
    ] = None,
    attention: Annotated[
        str | None,
        recipe_option("Any attention, such as lisa, landmark, lisa_landmark or flatten.", Plan.attention),
    ] = None,
    model_kwargs: Annotated[
        list[str] | None,
        recipe_option(
            "An attention option, such as truncation=5. Repeat for more.", "none", metavar="KEY=VALUE"
        ),
    ] = None,
    tolerance: Tolerance = None,
    blocks: Blocks = None,
    batch_size: Annotated[
        int | None,
        recipe_option("Images per step at the smallest size, in each process.", "by size and device", min=1),
    ] = None,
    lr: Annotated[
        float | None,
        recipe_option(
            "Peak learning rate of the end-to-end stage.", f"{Plan.lr}; {GENTLE_LR} from landmarks"
        ),
    ] = None,
    val_share: Annotated[
        float | None, recipe_option("The share held out, up to 256 images.", Plan.val_share)
    ] = None,
    seed: Annotated[
        int | None, recipe_option("Seeds the views and the held-out share.", Plan.seed, min=0, max=2**32 - 1)
    ] = None,
    own_scale: OwnScale = False,
    pixel_range: PixelRange = None,
    report: Annotated[bool, typer.Option(help="Compare the model with its teacher at the end.")] = True,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
    workers: Workers = None,
) -> None:
    """Give a pretrained ViT or pyramid a linear attention, and fit it on unlabelled pictures."""
    from lisa_models.convert.conversion import PICTURE_FILE, REPORT_FILE, run_conversion

    options = {
        "teacher": teacher,
        "images": images and str(images.resolve()),
        "img_size": parse_sizes(img_size) or None,
        "minutes": minutes,
        "steps": steps,
        "attention": attention,
        "model_kwargs": parse_attention_options(model_kwargs, tolerance) or None,
        "blocks": parse_blocks(blocks),
        "batch_size": batch_size,
        "lr": lr,
        "val_share": val_share,
        "seed": seed,
        "pixel_range": parse_pixel_range(pixel_range),
        "own_scale": own_scale or None,
    }
    if not (outcome := run_conversion(options, output, resume, report, device, precision, workers)):
        return
    folder, found = outcome
    if found:
        print_lines(*found.split("\n"))
    saved = f"The model, {REPORT_FILE} and {PICTURE_FILE} are" if found else "The model is"
    print_lines(f"{saved} in {folder}")
    print("The teacher's licence goes with the model.")
