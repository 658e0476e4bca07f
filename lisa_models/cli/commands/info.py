"""`lisa info`"""

import json
from typing import Annotated

from typer import Option

from lisa_models.cli.options import AsJson, ImageSize, SavedModel, parse_model_kwargs, parse_size
from lisa_models.errors import InputError
from lisa_models.runtime.printing import print_lines


def command(
    model: SavedModel,
    img_size: ImageSize = None,
    model_kwargs: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A model option, such as attention=flatten. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's options, parameters and multiply-accumulates, beside the paper's figures."""
    import torch

    from lisa_models.analysis.counts import count_model
    from lisa_models.analysis.paper import paper_row
    from lisa_models.loading.names import resolve
    from lisa_models.loading.opening import LOADING_OPTIONS, create_model, input_size_of
    from lisa_models.models.folder import amended_options, options_of

    source = resolve(model)
    name, saved = source.architecture, source.options
    options = amended_options(name, saved, parse_model_kwargs(model_kwargs or []))
    if "features_only" in options:
        raise InputError("lisa info counts whole models; for features_only, give num_classes=0 instead")
    if loading := sorted(options.keys() & LOADING_OPTIONS):
        raise InputError(f"lisa info loads no weights; leave out {loading[0]}, or name a model's folder")
    if img_size is not None:
        options["img_size"] = parse_size(img_size)
    with torch.device("meta"):
        built = create_model(name, options)
    _, height, width = input_size_of(built)
    try:
        counts = count_model(built)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"{name} cannot be counted at {height}x{width}: {error}") from None
    paper = paper_row(built) if name.startswith("lisa_") else None

    if as_json:
        answer = {"model": name, "parameters": counts.parameters, "macs": counts.macs}
        answer |= {"macs_without_norms": counts.products, "paper": paper and paper._asdict()}
        print(json.dumps(answer | {"options": options_of(built)}))
        return
    print_lines(f"{name} at {height}x{width}")
    print(f"Parameters: {counts.parameters:,}")
    print(
        f"Multiply-accumulates: {counts.macs / 1e9:.3f} G ({counts.products / 1e9:.3f} G without LayerNorm)"
    )
    if "landmark" in str(options_of(built).get("attention")):
        print("Landmark attention's work depends on the picture. This counts what most heads take.")
    if paper is None:
        print("The paper has no row for this model with these options.")
    else:
        cost = "" if paper.gmacs is None else f", {paper.gmacs} G"
        size = f"{paper.millions_of_parameters} M parameters"
        print(f"The paper's figures: {size}{cost}, {paper.top1}% ImageNet top-1")
    print_lines("Options:", *(f"  {key}={value!r}" for key, value in options_of(built).items()))
