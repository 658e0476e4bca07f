"""`lisa export`."""

import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from lisa_models.cli.options import MAX_IMAGE_SIDE, SavedModel, parse_size
from lisa_models.errors import InputError


def command(
    model: SavedModel,
    output: Annotated[Path, typer.Option(help="The .onnx file to write. It must not exist yet.")],
    img_size: Annotated[
        str | None,
        typer.Option(help="The size to record and check, as 384 or 800x1344.", show_default="the model's"),
    ] = None,
    tolerance: Annotated[float, typer.Option(help="How far the file may differ from PyTorch.")] = 1e-4,
    speed: Annotated[
        bool, typer.Option("--speed", help="Also time one image in onnxruntime and in PyTorch, on the CPU.")
    ] = False,
) -> None:
    """Write a saved model as an ONNX file, checked against PyTorch in onnxruntime."""
    size = None if img_size is None else parse_size(img_size)
    if size and size[0] * size[1] > MAX_IMAGE_SIDE**2:
        raise InputError(
            f"--img-size {img_size} is past the limit of {MAX_IMAGE_SIDE}x{MAX_IMAGE_SIDE} pixels in all: "
            "the check runs the model at that size. Give a smaller one."
        )

    from lisa_models.analysis.export import export_onnx
    from lisa_models.analysis.export_check import seconds_per_call
    from lisa_models.models.folder import load_model_folder

    loaded = load_model_folder(model)
    print("Exporting and checking, which can take minutes.", file=sys.stderr)
    export = export_onnx(loaded, output, size, tolerance)

    print("Against PyTorch, in onnxruntime:", *export.comparisons, sep="\n  ")
    shape = _, height, width = export.comparisons[0].shape
    sides = f"{height}, {width}" if export.fixed_because else "height, width"
    written = f"Wrote {output}: images (batch, {loaded.in_chans}, {sides}) to {export.output_name}."
    print(typer.format_filename(written))
    if export.fixed_because:
        print(f"It takes {height}x{width} only: {export.fixed_because}. --img-size exports another size.")
    if speed:
        times = seconds_per_call(loaded, output, shape)
        listed = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
        print(f"One {height}x{width} image on {torch.get_num_threads()} thread(s): {listed}")
