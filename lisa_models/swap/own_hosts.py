"""`linearize` on our own ViTs, which record their attention, so that a saved folder reopens as it was."""

from collections.abc import Callable
from typing import Any

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.swap.timm_layers import check_qkv_bias


def plan(model: Any, attention: str, chosen: list[int], options: dict[str, Any]) -> Callable[[], None]:
    """The change that gives the `chosen` blocks this attention, and leaves the others as they are."""
    every, recorded = set(range(len(model.blocks))), model.resolved_options()
    present = {name: recorded[name] for name in model._attention_options}
    held = set() if present["attention"] == "softmax" else every & set(recorded["blocks"] or every)
    layers = {index: block.attn for index, block in enumerate(model.blocks)}
    if attention == "landmark" and not all(getattr(layers[i], "follows_softmax", False) for i in chosen):
        raise InputError(
            f"landmark attention stands in for softmax, and this model's {present['attention']!r} is linear "
            "already; build it with attention='softmax' or 'landmark'"
        )
    for index in chosen:  # or its folder would describe other weights than it holds
        check_qkv_bias(layers[index], options.get("qkv_bias", True))
    factory = AttentionFactory(attention, options)
    factory.build(
        model.embed_dim, recorded["num_heads"], model.grids()[0], model.num_prefix_tokens, device="meta"
    )
    if attention == "softmax":
        kept = linear = held - set(chosen)
        wanted = present if kept else {"attention": "softmax"}
    else:
        wanted, linear = factory.options, held | set(chosen)
        kept = held if wanted == present else set()
        if held - set(chosen) - kept:
            raise InputError(
                f"one of our ViTs holds one attention beside softmax, and blocks {sorted(held)} have "
                f"{present}; include them in blocks=, or undo them with attention='softmax'"
            )

    def change() -> None:
        model.set_attention(blocks=sorted(linear) if linear and linear != every else None, **wanted)
        for index in kept:
            model.blocks[index].attn = layers[index]  # with all that it has learned

    return change
