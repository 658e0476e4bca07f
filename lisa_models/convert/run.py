"""A conversion from start to end, for `lisa linearize` and for Python."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lisa_models.convert.conversion_folder import ConversionFolder
from lisa_models.convert.convert import Conversion
from lisa_models.convert.report import Report
from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder
from lisa_models.pictures.sizes import MAX_IMAGE_SIDE, Size, by_area, sides
from lisa_models.runtime.hardware import Precision, join_processes
from lisa_models.runtime.progress import Reporter


def convert_pretrained(
    teacher: str | os.PathLike,
    images: str | os.PathLike | None,
    output: str | os.PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    img_sizes: Sequence[Size] | None = None,
    attention: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    report: bool = True,
    device: str = "auto",
) -> nn.Module | None:
    """What `lisa linearize` does. Returns the fitted model; under torchrun, only in the first process.

    `None` means the command's default.

    Args:
        teacher: a softmax ViT, Swin, PVT v1 or BiFormer, by name, folder or checkpoint file.
        images: a folder of pictures. Labels are not used.
        output: the model folder to write.
        minutes: the time to spend on fitting (60).
        steps: in place of `minutes`, so many for each block, and then as many end to end.
        img_sizes: the sizes to fit at, such as `[224, (800, 1344)]`.
        attention: any registered attention (`"lisa"`).
        model_kwargs: its options, and a pyramid's `linear_stages`, `window_size` or `num_heads`.
        batch_size: images in a step at the smallest size.
        seed: for the views and the held-out share.
        resume: go on with the conversion in `output`.
        report: write `report.txt` and `features.png` too.
        device: such as `"cpu"` or `"cuda:1"`.
    """
    try:
        sizes = by_area(img_sizes or ())
        are_valid = all(side in range(1, MAX_IMAGE_SIDE + 1) for size in sizes for side in sides(size))
    except (TypeError, ValueError):
        are_valid = False
    if not are_valid:
        raise InputError(f"img_sizes takes a list such as [224, (800, 1344)], not {img_sizes!r}.")
    options = {
        "teacher": os.fspath(teacher),
        "images": images and str(Path(images).resolve()),
        "minutes": minutes,
        "steps": steps,
        "img_size": sizes or None,
        "attention": attention,
        "model_kwargs": model_kwargs,
        "batch_size": batch_size,
        "seed": seed,
    }
    outcome = run_conversion(options, Path(output), resume, report, device)
    return load_model_folder(outcome[0]) if outcome else None


def run_conversion(
    options: dict[str, Any],
    output: Path | None,
    resume: bool,
    report: bool,
    device: str,
    precision: Precision = Precision.auto,
    workers: int | None = None,
) -> tuple[Path, Report | None] | None:
    """`options` are fields of `Plan`, or `None`. The first process gets the folder and any report."""
    options = {name: value for name, value in options.items() if value is not None}
    if "minutes" in options and "steps" in options:
        raise InputError("--minutes and --steps each set the budget. Give one of them.")
    with ExitStack() as stack:
        with join_processes(device, precision, workers) as hardware:
            reporter = stack.enter_context(Reporter(quiet=not hardware.is_primary))
            default = Path("runs", "converted")
            run = ConversionFolder(
                output or hardware.on_primary(lambda: ConversionFolder.numbered(default, resume).path)
            )
            hardware.on_primary(lambda: stack.enter_context(run.claim(resume)))
            conversion = Conversion(options, run, hardware, reporter)
            conversion.convert(report)
        if not hardware.is_primary:
            return None
        return run.path, conversion.report() if report and conversion.fits else None
