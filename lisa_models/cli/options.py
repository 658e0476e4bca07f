"""The arguments that several commands share."""

import ast
import json
import re
from typing import Annotated, Any

import typer

from lisa_models.errors import InputError
from lisa_models.pictures.sizes import MAX_IMAGE_SIDE, Size, by_area, compact
from lisa_models.runtime.settings import Precision

HARDWARE = "Hardware"
SIZE_HELP = "Input pixels: a side, or height and width, as in 224 or 336x448"
MODEL_HELP = "A model's folder, a name on Hugging Face such as OWNER/NAME, or one from lisa list or of timm's"

SavedModel = Annotated[str, typer.Argument(help=f"{MODEL_HELP}.")]
ImageSize = Annotated[
    str | None,
    typer.Option(metavar="N|HxW", help=f"{SIZE_HELP}.", show_default="the model's"),
]
PixelRange = Annotated[
    str | None,
    typer.Option(
        metavar="LOW,HIGH",
        help="The values of black and white in pictures of over 8 bits, such as 0,4095.",
        show_default="the model's, or else each file's whole depth",
    ),
]
BatchSize = Annotated[
    int | None, typer.Option(min=1, help="Images at a time.", show_default="by their pixels, up to 64")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[
    str,
    typer.Option(help="cpu, cuda, cuda:N or mps; auto takes a CUDA GPU if any.", rich_help_panel=HARDWARE),
]
PrecisionChoice = Annotated[
    Precision,
    typer.Option(
        help="auto is mixed precision on a GPU, and on a CPU that has bf16.",
        rich_help_panel=HARDWARE,
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="Processes that load images.",
        show_default="up to 8 with a GPU, else 0",
        rich_help_panel=HARDWARE,
    ),
]


def parse_model_kwargs(pairs: list[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs. Values take the form that JSON gives back, so they equal those of a saved run."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise InputError(f"--model-kwargs takes KEY=VALUE, such as truncation=5, not {pair!r}.")
        try:
            literal = text.capitalize() if text.lower() in ("true", "false", "none") else text
            options[key] = json.loads(json.dumps(ast.literal_eval(literal)))
        except (ValueError, SyntaxError, TypeError):
            options[key] = text
    return options


def parse_pixel_range(text: str | None) -> list[float] | None:
    """A list, as JSON gives back, so that it equals that of a saved run."""
    from lisa_models.pictures.pixel_range import checked_pixel_range

    if text is None:
        return None
    try:
        ends = [float(end) for end in text.split(",")]
        checked_pixel_range(ends)
    except ValueError:
        raise InputError(
            f"--pixel-range takes LOW,HIGH with LOW below HIGH, such as 0,4095; not {text!r}."
        ) from None
    return [int(end) if end.is_integer() else end for end in ends]


def recipe_option(description: str, default: object, *names: str, **limits: Any) -> Any:
    """These default to None, so that --resume and --demo can tell which ones were given."""
    return typer.Option(
        *names, help=description, show_default=str(default), rich_help_panel="Recipe", **limits
    )


def parse_size(text: str, option: str = "--img-size", sides: range = range(1, 65_537)) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text.lower())
    height, width = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if height not in sides or width not in sides:
        raise InputError(
            f"{option} {text!r} must look like 224 or 800x1344, with sides from {sides[0]} to {sides[-1]}"
        )
    return height, width


def parse_image_size(text: str | None) -> Size | None:
    """The `--img-size` of a command that reads pictures."""
    return None if text is None else compact(parse_size(text.strip(), sides=range(1, MAX_IMAGE_SIDE + 1)))


TeacherName = Annotated[
    str,
    typer.Argument(
        help="A ViT, Swin, PVT v1 or BiFormer: a timm name, a Hugging Face name such as "
        "facebook/dinov2-small, a folder, or a pyramid's checkpoint file."
    ),
]
PICTURES_HELP = "A folder of pictures, searched at any depth. Labels are not used."
Blocks = Annotated[
    str | None,
    typer.Option(
        metavar="N[-N][,N]",
        help="A ViT's blocks that get the attention, counted from 0, such as 2-11. The others keep softmax.",
        show_default="all",
    ),
]
OwnScale = Annotated[
    bool, typer.Option("--own-scale", help="Crop large pictures at their own scale, and do not shrink them.")
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        help="The error that landmark attention may make in each head; 0 is exact.", show_default="0.08"
    ),
]


def parse_attention_options(pairs: list[str] | None, tolerance: float | None) -> dict[str, Any]:
    return parse_model_kwargs(pairs or []) | ({} if tolerance is None else {"tolerance": tolerance})


def parse_sizes(given: list[str] | None) -> list[Size]:
    """`--img-size` may be repeated, or hold a list with commas."""
    words = [word for text in given or [] for word in text.replace(",", " ").split()]
    try:
        return by_area(parse_size(word, sides=range(1, MAX_IMAGE_SIDE + 1)) for word in words)
    except InputError:
        raise InputError(
            f"--img-size takes sides from 1 to {MAX_IMAGE_SIDE:,}, such as 224,448 or 336x448; "
            f"not {','.join(words)!r}."
        ) from None


def parse_blocks(text: str | None) -> list[int] | None:
    if text is None:
        return None
    blocks: set[int] = set()
    for word in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", word)
        if not (found and (span := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise InputError(f"--blocks takes numbers from 0 and ranges, such as 0,4-11; not {text!r}.")
        blocks.update(span)
    return sorted(blocks)
