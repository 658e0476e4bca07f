"""The arguments that `lisa linearize` and `lisa compare` share."""

import re
from typing import Annotated

import typer

from lisa_models.cli.options import parse_size
from lisa_models.errors import InputError
from lisa_models.pictures.sizes import MAX_IMAGE_SIDE, Size, by_area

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
