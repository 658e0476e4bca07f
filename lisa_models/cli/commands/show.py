"""`lisa show`."""

from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import Device, PixelRange, SavedModel, parse_image_size, parse_pixel_range
from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines


def command(
    model: SavedModel,
    image: Annotated[Path, typer.Argument(help="A photograph. It is resized, and not cropped.")],
    point: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y",
            help="A pixel of the photograph, from its top left; or cls, for the class token.",
            show_default="the centre",
        ),
    ] = None,
    layer: Annotated[
        list[int] | None,
        typer.Option(
            help="A block, counted from 0. With --html, repeat it to keep several.",
            show_default="the middle one; with --html, as many as fit in 12 MB",
        ),
    ] = None,
    head: Annotated[
        int | None, typer.Option(min=0, help="A head, counted from 0.", show_default="their mean")
    ] = None,
    hops: Annotated[
        int | None,
        typer.Option(min=1, max=12, help="Hops to draw, from hop 0.", show_default="the layer's, up to 8"),
    ] = None,
    img_size: Annotated[
        str | None,
        typer.Option(
            metavar="N|HxW",
            help="The input's short side, or its height and width.",
            show_default="the model's",
        ),
    ] = None,
    html: Annotated[
        bool,
        typer.Option("--html", help="Write a page, of at most 100 MB, on which a click picks the patch."),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(help="The file to write.", show_default="IMAGE-attention.png or .html, here"),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    pixel_range: PixelRange = None,
    device: Device = "auto",
) -> None:
    """Draw what one patch attends to: each hop, the local branch and their mix."""
    from lisa_models.analysis.attention_maps.capture import Request, find_sites, look, read_photo
    from lisa_models.analysis.attention_maps.figure import draw_png
    from lisa_models.analysis.attention_maps.page import build_page, layers_of_page
    from lisa_models.loading.opening import open_model
    from lisa_models.pictures.sizes import sides
    from lisa_models.pictures.survey import survey
    from lisa_models.runtime.files import atomic_write
    from lisa_models.runtime.hardware import choose_hardware
    from lisa_models.runtime.progress import Reporter

    if layer and len(layer) > 1 and not html:
        raise InputError("a picture shows one layer. Give --layer once, or add --html.")
    levels, size = parse_pixel_range(pixel_range), parse_image_size(img_size)
    if size and "x" in str(img_size).lower():  # 224x224 is a square, whatever the photograph's shape
        size = sides(size)
    opened = open_model(model, "ours", Reporter().say)
    if hasattr(opened.model, "set_attention") and opened.model.resolved_options()["attention"] == "softmax":
        opened.model.set_attention("landmark")  # a ViT runs as in `lisa features`
    network = opened.model.to(choose_hardware(device).device)
    levels = levels or opened.preprocessing.get("pixel_range")
    find_sites(network, layer or None)  # refuses a model with nothing to show
    photo, full_size = read_photo(image, network, size, levels)
    survey([image], levels, Reporter().say, is_saved=not pixel_range)
    output = _checked_output(output, image, ".html" if html else ".png", overwrite)
    request = Request(layer or [], _parse_point(point, full_size), head, hops, size, full_size)
    kept = layers_of_page(network, request) if html else []
    name = typer.format_filename(image.name)  # names need not be valid Unicode
    with Reporter(activity="Drawing"):
        view = look(network, photo, name, request, kept)
        content = build_page(view) if html else draw_png(view)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(content)
    print_lines(f"Wrote {output} ({len(content) / 1e6:.1f} MB)")
    if html and not layer and len(kept) < len(view.alphas):
        print(
            f"To stay small, it holds only these layers: {', '.join(map(str, kept))}. --layer chooses others."
        )


def _parse_point(text: str | None, size: tuple[int, int]) -> tuple[float, float] | None:
    if text is None:
        return size[0] // 2, size[1] // 2
    if text == "cls":
        return None
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--point takes X,Y in pixels, such as 120,80, or cls; not {text!r}.") from None
    return x, y


def _checked_output(output: Path | None, image: Path, suffix: str, overwrite: bool) -> Path:
    output = output or Path(f"{image.stem}-attention{suffix}")
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give --output the name of a {suffix} file.")
    if output.suffix.lower() != suffix:
        other = "leave out --html for a .png" if suffix == ".html" else "add --html for a page"
        raise InputError(f"{output} must end in {suffix}. Rename it, or {other}.")
    if output.exists() and output.samefile(image):
        raise InputError(f"{output} is the photograph itself. Give another --output.")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists. Give another --output, or add --overwrite.")
    return output
