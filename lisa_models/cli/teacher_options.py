"""The arguments that `lisa linearize` and `lisa compare` share."""

from pathlib import Path
from typing import Annotated

import typer

from lisa_models.cli.options import MAX_IMAGE_SIDE
from lisa_models.errors import InputError

TeacherName = Annotated[
    str,
    typer.Argument(
        help="A plain ViT: a timm name, a Hugging Face name such as facebook/dinov2-small, or a folder."
    ),
]
Pictures = Annotated[
    Path, typer.Argument(help="A folder of pictures, searched at any depth. Labels are not used.")
]


def parse_sizes(given: list[str] | None) -> list[int]:
    """`--img-size` may be repeated, or hold a list with commas."""
    words = [word for text in given or [] for word in text.replace(",", " ").split()]
    for word in words:
        if not (word.isdecimal() and 0 < int(word) <= MAX_IMAGE_SIDE):
            raise InputError(
                f"--img-size takes sides from 1 to {MAX_IMAGE_SIDE:,}, such as 224,448; not {word!r}."
            )
    return sorted(set(map(int, words)))
