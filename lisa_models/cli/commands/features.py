"""`lisa features`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import (
    Device,
    PixelRange,
    PrecisionChoice,
    Tolerance,
    parse_attention_options,
    parse_pixel_range,
    parse_size,
)
from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines
from lisa_models.runtime.settings import Precision

model_option = partial(typer.Option, rich_help_panel="Model")
size_option = partial(typer.Option, rich_help_panel="Size")


def command(
    model: Annotated[
        str,
        typer.Argument(
            help="A saved model's folder, or a pretrained ViT: one of our names, timm's, "
            "or a Hugging Face name such as facebook/dinov2-small."
        ),
    ],
    pictures: Annotated[list[Path], typer.Argument(help="Image files, or folders to search at any depth.")],
    output: Annotated[Path, typer.Option(help="The folder to fill. What is already done there is skipped.")],
    components: Annotated[
        bool, typer.Option("--components", help="Also draw each map's principal components in colour.")
    ] = False,
    layers: Annotated[
        str | None,
        typer.Option(
            metavar="N[,N]",
            help="Blocks, or a pyramid's stages, counted from 0, or from the end if negative.",
            show_default="the last",
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|fp16|bf16", help="How features are stored.")] = "fp32",
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace files made with other settings or from other pictures."),
    ] = False,
    pixel_range: PixelRange = None,
    attention: Annotated[
        str | None,
        model_option(
            metavar="landmark|softmax",
            help="softmax is exact, and takes quadratic time.",
            show_default="landmark in place of a ViT's softmax",
        ),
    ] = None,
    tolerance: Tolerance = None,
    model_kwargs: Annotated[
        list[str] | None,
        model_option(
            metavar="KEY=VALUE",
            help="An option of landmark attention, such as exact_below=0, or of a timm model's constructor.",
        ),
    ] = None,
    img_size: Annotated[
        str | None,
        size_option(
            metavar="N|HxW", help="Resize every picture to this, with no crop.", show_default="its own size"
        ),
    ] = None,
    scale: Annotated[
        float | None, size_option(help="Resize every picture by this factor, such as 0.5.")
    ] = None,
    tile: Annotated[
        int | None,
        size_option(
            help="Cut larger pictures into tiles of this side in pixels, and blend their maps.",
            show_default="whole pictures",
        ),
    ] = None,
    overlap: Annotated[
        int | None,
        size_option(help="The least that tiles share, in pixels.", show_default="an eighth of a tile"),
    ] = None,
    max_patches: Annotated[
        int | None, size_option(help="Refuse a picture or tile of more patches.", show_default="131072")
    ] = None,
    device: Device = "auto",
    precision: PrecisionChoice = Precision.auto,
) -> None:
    """Write each picture's map of patch features, and its pooled vector."""
    from lisa_models.features.extractor import Extractor
    from lisa_models.features.folder import OutputFolder, find_jobs
    from lisa_models.features.options import MAX_PATCHES, Options
    from lisa_models.pictures.finding import counted
    from lisa_models.runtime.hardware import join_processes
    from lisa_models.runtime.progress import Reporter

    options = Options(
        attention=attention,
        model_kwargs=parse_attention_options(model_kwargs, tolerance),
        layers=[-1] if layers is None else _parse_layers(layers),
        dtype=dtype,
        img_size=None if img_size is None else parse_size(img_size),
        scale=scale,
        tile=tile,
        overlap=overlap,
        max_patches=MAX_PATCHES if max_patches is None else max_patches,
        pixel_range=parse_pixel_range(pixel_range),
        are_flags=True,
    )
    with join_processes(device, precision, 0) as hardware, Reporter(not hardware.is_primary) as reporter:
        jobs = hardware.on_primary(lambda: find_jobs(pictures, output, reporter.say))
        extractor = Extractor(model, options, hardware, reporter.say)
        counts = OutputFolder(output, extractor, components, overwrite, reporter).fill(jobs, hardware)
    if not hardware.is_primary:
        return
    summary = f"Wrote the features of {counted(counts['written'], 'picture')} to {output}"
    summary += f"; {counts['done']:,} done before" if counts["done"] else ""
    summary += f"; {counts['failed']:,} left out, as named above" if counts["failed"] else ""
    print_lines(f"{summary}.")
    if counts["failed"]:
        raise typer.Exit(1)


def _parse_layers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"--layers takes numbers with commas, such as 5,11 or -1; not {text!r}.") from None
