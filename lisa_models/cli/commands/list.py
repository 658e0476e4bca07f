"""`lisa list`"""

import fnmatch
from typing import Annotated, Any

from typer import Argument, Option

from lisa_models.cli.options import parse_size
from lisa_models.errors import InputError


def command(
    pattern: Annotated[str, Argument(help="Part of a name, such as pvt or 'deit*tiny'.")] = "",
    img_size: Annotated[
        str | None, Option(help="Input pixels, as 384 or 800x1344.", show_default="each model's")
    ] = None,
    recipes: Annotated[bool, Option("--recipes", help="List the ImageNet recipes' files instead.")] = False,
) -> None:
    """List the models, with their sizes beside the paper's figures, and where any weights come from."""
    import timm
    from rich.console import Console
    from rich.table import Column, Table

    from lisa_models.analysis.counts import count_model
    from lisa_models.analysis.paper import paper_row
    from lisa_models.training.timm_scripts import RECIPES

    known = sorted(path.name for path in RECIPES.glob("*.yaml")) if recipes else timm.list_models("lisa_*")
    names = fnmatch.filter(known, f"*{pattern}*")
    if not names:
        raise InputError(f"no name matches {pattern!r}; leave it out to see them all")
    if recipes:
        print(*(RECIPES / name for name in names), sep="\n")
        return

    size = None if img_size is None else parse_size(img_size)
    headers = ("Input", "Params (M)", "GMACs", "Paper's\nparams", "Paper's\nGMACs", "Paper's\ntop-1")
    table = Table(Column("Model", no_wrap=True), *(Column(h, justify="right") for h in headers), box=None)
    for name in names:
        model: Any = timm.create_model(name, img_size=size, device="meta")
        counts = count_model(model)
        paper = paper_row(model) or (None,) * 3
        ours = (
            "x".join(map(str, model.img_size)),
            f"{counts.parameters / 1e6:.3f}",
            f"{counts.macs / 1e9:.3f}",
        )
        table.add_row(name, *ours, *("-" if figure is None else str(figure) for figure in paper))
    console = Console(highlight=False, width=120)  # a narrower one would cut figures short
    console.print(table)
    if published := [name for name in names if timm.is_model_pretrained(name)]:
        sources = Table("With pretrained=True", "Weights on Hugging Face", "Licence", box=None)
        for name in published:
            settings: Any = timm.get_pretrained_cfg(name)
            sources.add_row(name, settings.hf_hub_id, settings.license)
        console.print("", sources)
