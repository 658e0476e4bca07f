"""Finding a model's attention layers, and choosing among them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTIONS, attention_class
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import Block


class Site(NamedTuple):
    name: str
    block: Block
    reduction: int
    prefix: int  # tokens ahead of the grid

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Any:
        layer: Any = self.block.attn
        return layer.factors(x, grid)


def find_sites(model: nn.Module, layers: Iterable[int] | None = None) -> dict[int, Site]:
    """The blocks whose attention has factors, or those in `layers`. All blocks are counted, from 0."""
    if not isinstance(model, Backbone):
        raise InputError(
            "attention maps need a whole model from timm.create_model('lisa_...'), "
            f"not {type(model).__name__}"
        )
    coarsest = model.feature_info[-1]["reduction"]  # in a pyramid, a class token joins the last stage
    everything = [
        Site(name, block, level["reduction"], model.num_prefix_tokens * (level["reduction"] == coarsest))
        for level in model.feature_info
        for name, block in model.get_submodule(level["module"]).named_modules(prefix=level["module"])
        if isinstance(block, Block)
    ]
    sites = {index: site for index, site in enumerate(everything) if hasattr(site.block.attn, "factors")}
    if not sites:
        showable = [name for name in ATTENTIONS if hasattr(attention_class(name), "factors")]
        if (attention := model.resolved_options()["attention"]) in showable:
            raise InputError(
                f"no layer of this model has {attention} attention. Build it with linear_stages."
            )
        raise InputError(
            f"attention={attention!r} has no factored transition matrix to show. "
            f"Use a model whose attention is one of {', '.join(showable)}."
        )
    if not isinstance(layers, Iterable | None):
        raise InputError(f"layers must be a list, such as [{layers!r}]")
    chosen = list(sites if layers is None else layers)
    for index in chosen:
        if index not in sites:
            is_softmax = index in range(len(everything))
            cause = f"layer {index} keeps softmax attention" if is_softmax else f"there is no layer {index!r}"
            raise InputError(f"{cause}. Choose among layers {', '.join(map(str, sites))}.")
    return {index: site for index, site in sites.items() if index in chosen}
