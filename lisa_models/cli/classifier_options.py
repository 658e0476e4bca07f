"""The arguments that `lisa train`, `lisa eval` and `lisa predict` share."""

import ast
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from lisa_models.errors import InputError
from lisa_models.training.hardware import Precision

HARDWARE = "Hardware"
MAX_IMAGE_SIDE = 4096

SavedModel = Annotated[
    Path, typer.Argument(help="A saved model's folder, such as the --output of lisa train.")
]
ImageSize = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_IMAGE_SIDE, help="Input side in pixels.", show_default="the model's"),
]
BatchSize = Annotated[int, typer.Option(min=1, help="Images at a time.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[
    str, typer.Option(help="cpu, cuda or cuda:N; auto takes a GPU if any.", rich_help_panel=HARDWARE)
]
PrecisionChoice = Annotated[
    Precision,
    typer.Option(
        help="auto is mixed precision on a GPU, and for training on a CPU with bf16.",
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
