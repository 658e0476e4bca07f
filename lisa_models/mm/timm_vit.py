"""timm's own ViTs as backbones: building one under another attention, and loading its weights."""

import inspect
import logging
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import timm
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer

from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTION_OPTIONS, attention_class
from lisa_models.storage.state_dicts import find_state_dict
from lisa_models.storage.stored import read_stored
from lisa_models.swap.linearize import linearize

_TIMM_OPTIONS = {name for kind in (VisionTransformer, Eva) for name in inspect.signature(kind).parameters}
_AFTER_THE_BLOCKS = ("norm.", "fc_norm.", "attn_pool.", "head.", "head_dist.")


def create_linearized(name: str, pretrained: bool, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that its new attention has added."""
    options = {"dynamic_img_size": True, "dynamic_img_pad": True, **options}  # a pipeline gives any size
    attention = options.pop("attention", None) or "landmark"
    attention_class(attention)  # an entry point's options are known only once it is loaded
    swap = {key: options.pop(key) for key in ({"blocks", *ATTENTION_OPTIONS} - _TIMM_OPTIONS) & set(options)}
    not_a_vit = InputError(f"{name} is not one of timm's plain ViTs, which are VisionTransformer and Eva")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except TypeError as error:
        if "dynamic_img_" not in str(error):
            raise
        raise not_a_vit from None
    if not isinstance(model, VisionTransformer | Eva):
        raise not_a_vit
    own = set(model.state_dict())
    return linearize(model, attention, **swap), model.state_dict().keys() - own


def load_timm_weights(
    model: Any,
    source: str | Mapping[str, Any],
    added: Collection[str],
    *,
    use_ema: bool,
    prefix: str,
    logger: logging.Logger,
) -> None:
    """Load all of the ViT or nothing. The `added` tensors stay fresh if the checkpoint has none of them."""
    label = source if isinstance(source, str) else "the given weights"
    content = read_stored(source).content if isinstance(source, str) else source
    state, _ = find_state_dict(content, use_ema, prefix, label)
    target = model.state_dict()
    if any(name not in state or state[name].shape != target[name].shape for name in target):
        # timm's filter knows the publishers' key names, and resizes the position table.
        family = Eva if isinstance(model, Eva) else VisionTransformer
        try:
            state = sys.modules[family.__module__].checkpoint_filter_fn(state, model)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(f"cannot load {label} into this {family.__name__}: {error}") from None
    state = {name: tensor for name, tensor in state.items() if not _was_pruned(name, model)}
    fresh = target.keys() & added if state.keys().isdisjoint(added) else set()
    faults = {
        "it lacks": target.keys() - state - fresh,
        "it has another shape for": {n for n in target.keys() & state if state[n].shape != target[n].shape},
        "the model has no place for": state.keys() - target,
    }
    for fault, names in faults.items():
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(
                f"cannot load {label} into this {type(model).__name__}: {fault} {min(names)}{others}. "
                "Use a checkpoint of the same timm model and attention"
            )
    model.load_state_dict(target | state)
    report = f"Loaded {len(state)} of {len(target)} tensors from {label}"
    if fresh:
        logger.warning(f"{report}; the attention's own {len(fresh)} are fresh")
    else:
        logger.info(report)


def _was_pruned(name: str, model: Any) -> bool:
    block = re.match(r"blocks\.(\d+)\.", name)
    if block is None:
        return name.startswith(_AFTER_THE_BLOCKS)
    return len(model.blocks) <= int(block[1]) < len(model.feature_info)  # which keeps every block's entry
