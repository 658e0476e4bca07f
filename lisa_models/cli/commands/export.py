"""`lisa export`."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lisa_models.cli.options import MODEL_HELP, parse_size
from lisa_models.errors import InputError
from lisa_models.pictures.sizes import MAX_IMAGE_SIDE
from lisa_models.runtime.printing import print_lines

if TYPE_CHECKING:
    from lisa_models.analysis.export.subject import Subject


def command(
    model: Annotated[str, typer.Argument(help=f"{MODEL_HELP}; or a run of mmseg or mmdet.")],
    output: Annotated[Path, typer.Option(help="The .onnx file to write. It must not exist yet.")],
    patches: Annotated[
        bool, typer.Option("--patches", help="Give the patch map and pooled vector, as lisa features does.")
    ] = False,
    img_size: Annotated[
        str | None,
        typer.Option(help="The size to record and check, as 384 or 800x1344.", show_default="the model's"),
    ] = None,
    fixed_size: Annotated[
        bool, typer.Option("--fixed-size", help="Take that size only. A small one needs no If or Loop.")
    ] = False,
    tolerance: Annotated[float, typer.Option(help="How far the file may differ from PyTorch.")] = 1e-4,
    int8: Annotated[
        Path | None,
        typer.Option(metavar="PICTURES", help="Run linear layers in 8 bits, and check that on this folder."),
    ] = None,
    min_cosine: Annotated[
        float, typer.Option(help="How like PyTorch's the outputs must be with landmarks, or in int8.")
    ] = 0.98,
    speed: Annotated[
        bool, typer.Option("--speed", help="Also time one image in onnxruntime and in PyTorch, on the CPU.")
    ] = False,
) -> None:
    """Write a model as an ONNX file, checked against PyTorch in onnxruntime."""
    import torch

    from lisa_models.pictures.finding import gather_images
    from lisa_models.runtime.progress import Reporter

    size = None if img_size is None else parse_size(img_size)
    if size and size[0] * size[1] > MAX_IMAGE_SIDE**2:
        raise InputError(
            f"--img-size {img_size} is past the limit of {MAX_IMAGE_SIDE}x{MAX_IMAGE_SIDE} pixels in all: "
            "the check runs the model at that size. Give a smaller one."
        )
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"exporting needs more packages. Run: pip install {' '.join(missing)}")

    from lisa_models.analysis.export.write import Request, export_onnx, seconds_per_call

    pictures = gather_images([int8], Reporter().say) if int8 else []
    request = Request(output, tolerance, fixed_size, pictures, min_cosine)
    with Reporter(activity="Exporting and checking") as reporter:
        subject = _open(model, size, patches, reporter.say)
        reporter.say("Exporting and checking, which can take minutes.")
        export = export_onnx(subject, request)

    print("Against PyTorch, in onnxruntime:", *export.checks, sep="\n  ")
    height, width = subject.size
    sides = f"{height}, {width}" if export.fixed_because else "height, width"
    written = f"Wrote {output}: images (batch, {subject.channels}, {sides}) to {', '.join(subject.outputs)}."
    print_lines(written)
    if export.fixed_because:
        print(f"It takes {height}x{width} only: {export.fixed_because}. --img-size exports another size.")
    if left_out := subject.facts.get("left_out"):
        print(f"Left out: {left_out}.")
    if speed:
        times = seconds_per_call(subject, output)
        listed = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
        print(f"One {height}x{width} image on {torch.get_num_threads()} thread(s): {listed}")


def _open(model: str, size: tuple[int, int] | None, patches: bool, say: Callable[[str], None]) -> "Subject":
    from lisa_models.analysis.export.subject import Subject, subject_of
    from lisa_models.loading.names import resolve
    from lisa_models.loading.opening import open_model
    from lisa_models.storage.mm_runs import require_toolboxes

    source = resolve(model)
    if not source.run:
        return subject_of(open_model(source, "ours", say).model, size, patches)
    if patches:
        raise InputError(f"--patches is for a model's folder or name, and {model} is a run. Leave it out.")
    require_toolboxes(model)
    from lisa_models.mm.exporting import exportable
    from lisa_models.mm.runs import load_run

    part = exportable(load_run(source.run))
    return Subject(part, dict.fromkeys(part.outputs, 1), part.stride, part.smallest_side, part.facts(size))
