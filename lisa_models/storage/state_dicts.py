"""Finding a network's own state dict inside whatever a training script saved."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lisa_models.errors import InputError

# The first convolution, in every layout that loads. What stands before it is the network's prefix.
_STEM = re.compile(
    r"((?:.+\.)??)(?:patch_embed1?\.proj|stages\.0\.downsample\.(?:proj|0)|downsample_layers\.0\.0"
    r"|(?:(?:vit|deit|dinov2|dinov2_with_registers|vision_model)\.)?"
    r"embeddings\.patch_embedding(?:s\.projection)?)\.weight"
)
# DDP, AveragedModel, torch.compile and FSDP add these, wherever in a model they are applied.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def find_state_dict(
    checkpoint: Any, use_ema: bool, prefix: str, label: str
) -> tuple[dict[str, Tensor], bool]:
    """The network's tensors without any prefix, and whether they are the averaged ones."""
    checkpoint = checkpoint if isinstance(checkpoint, Mapping) else {}
    place = _place(checkpoint, use_ema)
    state = _tensors(checkpoint[place] if place else checkpoint)
    if not place and not _prefixes(state):  # such as {"model_state_dict": ..., "optimizer": ...}
        entries = [_tensors(v, f"{key}.") for key, v in checkpoint.items() if isinstance(v, Mapping)]
        state = {name: t for entry in entries if _prefixes(entry) for name, t in entry.items()} or state

    given = _WRAPPERS.sub("", prefix.rstrip(".") + ".") if prefix else ""
    found = _prefixes(state)
    state = {name.removeprefix(given): t for name, t in state.items() if name.startswith(given)}
    if not state:
        hint = f". Pass {_choices(found)}" if found else ""
        raise InputError(f"found no weights in {label}" + (f" under {prefix!r}{hint}" if prefix else ""))
    inner = _prefixes(state)
    if inner and "" not in inner:
        # Tensors beside the network may be its head, which only the user can choose to leave behind.
        if len(inner) > 1 or not (given or all(name.startswith(inner[0]) for name in state)):
            raise InputError(
                f"{label} holds more than one network's weights. Choose them with load_weights(model, "
                f"checkpoint, {_choices([given + name for name in inner])}), or in init_cfg with that prefix"
            )
        state = {name.removeprefix(inner[0]): t for name, t in state.items() if name.startswith(inner[0])}
    return state, place.endswith("_ema")


def plain_state_dict(checkpoint: Any) -> dict[str, Tensor]:
    """The tensors of one of timm's own models, which transformers' wrapper may have saved."""
    checkpoint = checkpoint if isinstance(checkpoint, Mapping) else {}
    state = _tensors(checkpoint.get(_place(checkpoint, use_ema=True), checkpoint))
    return {name.removeprefix("timm_model."): tensor for name, tensor in state.items()}


def _place(checkpoint: Mapping[Any, Any], use_ema: bool) -> str:
    places = ("state_dict_ema", "model_ema") * use_ema + ("state_dict", "model")
    return next((place for place in places if isinstance(checkpoint.get(place), Mapping)), "")


def _tensors(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    return {
        _WRAPPERS.sub("", f"{prefix}{name}"): tensor
        for name, tensor in content.items()
        if isinstance(tensor, Tensor) and str(name).rpartition(".")[2] != "n_averaged"
    }


def _prefixes(state: Mapping[str, Tensor]) -> list[str]:
    return [found[1] for found in map(_STEM.fullmatch, state) if found]


def _choices(prefixes: list[str]) -> str:
    return " or ".join(f"prefix={prefix!r}" for prefix in prefixes)
