"""The one loader. It accounts for every tensor on both sides, and raises on any that it cannot explain."""

import argparse
import logging
import math
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.layers import resize_rel_pos_bias_table, to_2tuple
from timm.models import adapt_input_conv, clean_state_dict
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.position import resize_table
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import WEIGHTS_FILE, read_model_config
from lisa_models.models.published import translate

_logger = logging.getLogger(__name__)

# What may differ between two models of one host: the head, the final norm, PVT's class token, and all of
# an attention layer but its projections (the last stage of softmax BiFormer has no bias on `qkv`).
_OPTIONAL = re.compile(
    r"(head|norm|fc_norm)\.|stages\.\d\.(cls_token|pos_embed_prefix)$"
    r"|.+\.attn\.(qkv\.bias|(?!(q|kv|qkv|proj)\.))"
)
# These can change what a model computes and leave its tensors' shapes alone.
_INVISIBLE_OPTIONS = (
    "num_heads",
    "feature_map",
    "focus_power",
    "local_window",
    "alpha",
    "beta",
    "truncation",
    "hop_weighting",
    "attention",
    "linear_stages",
    "window_size",
    "n_win",
    "norm_eps",
)
_GRID_TABLES = (".key_pos", ".pos_embed", "_bias.rows", "_bias.columns")
# Training scripts store their settings beside the weights. Swin's and FLatten's are read as plain mappings.
_HARMLESS_GLOBALS: list[Any] = [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]


@dataclass(frozen=True)
class LoadReport:
    """Tensor names by what became of them. `str(report)` is one line."""

    source: str
    loaded: tuple[str, ...]
    resized: tuple[str, ...]  # those of `loaded` that were fitted to another size
    fresh: tuple[str, ...]  # in the model, and left as they were
    unused: tuple[str, ...]  # in the checkpoint, with no place in the model
    other_options: tuple[str, ...]  # as `name=value`, where a folder's differ from the model's

    def __str__(self) -> str:
        parts = [
            f"Loaded {len(self.loaded)} of {len(self.loaded) + len(self.fresh)} tensors from {self.source}"
        ]
        for label, names in (("resized", self.resized), ("fresh", self.fresh), ("unused", self.unused)):
            if names:
                parts.append(f"{len(names)} {label} ({_kinds(names)})")
        if self.other_options:
            parts.append(f"unlike this model, it was saved with {', '.join(self.other_options)}")
        return "; ".join(parts)


def load_weights(
    model: nn.Module,
    source: str | os.PathLike | Mapping[str, Any],
    *,
    use_ema: bool = True,
    prefix: str = "",
    logger: logging.Logger = _logger,
) -> LoadReport:
    """Load `source` into one of our models or its `features_only` form, and log the report.

    Nothing is changed unless the whole checkpoint fits; otherwise this raises `InputError`.

    Args:
        source: a model folder, a checkpoint file, or what such a file holds.
        use_ema: prefer a training checkpoint's averaged weights, as timm does.
        prefix: take only the keys under it, such as `"backbone.model."` in one of our detectors.
    """
    backbone = getattr(model, "model", model)
    if not isinstance(backbone, Backbone):
        raise InputError(f"load_weights takes a lisa_* model, not a {type(model).__name__}")
    label = "the given weights" if isinstance(source, Mapping) else str(source)
    checkpoint, saved = (source, {}) if isinstance(source, Mapping) else _read(Path(source))
    state, is_ema = _weights_in(checkpoint, use_ema, prefix, label)
    target = backbone.state_dict()
    state = {name: t for name, t in translate(state, target).items() if not _was_pruned(name, backbone)}

    fitted, resized = {}, []
    for name in (name for name in target if name in state):
        tensor = _fit(name, state, target[name], backbone, saved)
        if tensor.shape == target[name].shape:
            fitted[name] = tensor
            resized += [name] if tensor is not state[name] else []
    fresh = [name for name in target if name not in fitted]
    unused = [name for name in state if name not in fitted]
    _refuse_mismatch(backbone, state, fresh, unused, label)

    backbone.load_state_dict(target | fitted)
    label += " (EMA)" if is_ema else ""
    others = _other_options(saved, backbone.resolved_options())
    report = LoadReport(label, tuple(fitted), tuple(resized), tuple(fresh), tuple(unused), others)
    is_warm_start = others or any(not name.startswith("head.") for name in fresh)
    logger.log(logging.WARNING if is_warm_start else logging.INFO, "%s", report)
    return report


def _read(path: Path) -> tuple[Any, dict[str, Any]]:
    """A file's content, and the options that a folder's model was saved with."""
    saved = {}
    if path.is_dir():
        saved = read_model_config(path).get("model_args", {})
        pickled = path / "pytorch_model.bin"  # what timm's `save_for_hf` may write instead
        path = pickled if pickled.is_file() and not (path / WEIGHTS_FILE).exists() else path / WEIGHTS_FILE
    if not path.is_file():
        raise InputError(f"there are no weights at {path}; give a model folder or a checkpoint file")
    return read_checkpoint(path), saved


def read_checkpoint(path: Path) -> Any:
    """A file's content. Nothing in it can run."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} cannot be loaded safely: it is no checkpoint, or it holds more than tensors. "
            "If you trust it, save its state dict alone and load that"
        ) from None
    except Exception as error:  # a damaged file can fail anywhere in either parser
        raise InputError(
            f"{path} is damaged or is not a checkpoint ({type(error).__name__}: {error})"
        ) from None


def _weights_in(checkpoint: Any, use_ema: bool, prefix: str, label: str) -> tuple[dict[str, Tensor], bool]:
    """A checkpoint's state dict, without wrappers' prefixes, and whether it is the averaged one."""
    checkpoint = checkpoint if isinstance(checkpoint, Mapping) else {}
    places = ("state_dict_ema", "model_ema") * use_ema + ("state_dict", "model")
    place = next((place for place in places if isinstance(checkpoint.get(place), Mapping)), "")
    content = checkpoint[place] if place else checkpoint
    state = clean_state_dict({str(name): t for name, t in content.items() if isinstance(t, Tensor)})
    state = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
    if not state:
        raise InputError(f"found no weights in {label}" + (f" under {prefix!r}" if prefix else ""))
    return {name.removeprefix("model."): t for name, t in state.items()}, place.endswith("_ema")


def _fit(name: str, state: dict[str, Tensor], like: Tensor, model: Backbone, saved: dict[str, Any]) -> Tensor:
    """`state[name]`, adapted to the model where only the image's size or channels differ."""
    tensor = state[name]
    if tensor.ndim != like.ndim:
        return tensor
    if name == "pos_embed":
        return _fit_flat_table(state, model, saved) if tensor.shape[2] == like.shape[2] else tensor
    if tensor.shape == like.shape:
        return tensor
    if name.endswith(_GRID_TABLES):
        return resize_table(tensor.float(), (like.shape[0], like.shape[1]))
    if name.endswith(".relative_position_bias_table") and tensor.shape[1] == like.shape[1]:
        window = (math.isqrt(len(like)) + 1) // 2
        return resize_rel_pos_bias_table(tensor.float(), (window, window), tuple(like.shape))
    first_conv = next(path for path, module in model.named_modules() if isinstance(module, nn.Conv2d))
    if name == f"{first_conv}.weight" and tensor.shape[1] in (1, 3):
        # A grey filter is an RGB filter that weighs the colours alike.
        colour = tensor.expand(-1, 3, -1, -1) / 3 if tensor.shape[1] == 1 else tensor
        return adapt_input_conv(model.in_chans, colour)
    return tensor


def _fit_flat_table(state: dict[str, Tensor], model: Any, saved: dict[str, Any]) -> Tensor:
    """A ViT's table is flat, so its grid is the first candidate that accounts for all of its rows."""
    table = state["pos_embed"]
    cells = table.shape[1] - model.num_prefix_rows
    candidates = [to_2tuple(saved["pos_embed_grid"])] if saved.get("pos_embed_grid") else []
    if saved.get("img_size"):
        candidates += [tuple(side // model.patch_size for side in to_2tuple(saved["img_size"]))]
    candidates += [tuple(t.shape[:2]) for name, t in state.items() if name == "blocks.0.attn.key_pos"]
    candidates += [model.table_grid, (math.isqrt(max(cells, 0)),) * 2]
    grid = next((grid for grid in candidates if math.prod(grid) == cells > 0), None)
    return table if grid is None else model.resized_positions(table, grid, model.table_grid)


def _was_pruned(name: str, model: Backbone) -> bool:
    level = re.match(rf"{model.levels_name}\.(\d+)\.", name)
    return model.is_pruned and level is not None and int(level[1]) >= len(model.reductions)


def _other_options(saved: dict[str, Any], ours: dict[str, Any]) -> tuple[str, ...]:
    shared = [name for name in _INVISIBLE_OPTIONS if name in saved and name in ours]
    as_saved = {name: list(value) if isinstance(value, tuple) else value for name, value in ours.items()}
    return tuple(f"{name}={saved[name]}" for name in shared if saved[name] != as_saved[name])


def _refuse_mismatch(
    model: Backbone, state: dict[str, Tensor], fresh: list[str], unused: list[str], label: str
) -> None:
    parts = {_part(name) for name in state}
    absent = [name for name in fresh if name not in state]
    faults = {
        # An optional part is left out whole. If some of it is there, the rest was lost.
        "it lacks": [name for name in absent if not _OPTIONAL.match(name) or _part(name) in parts],
        "it has other shapes for": [name for name in fresh if name in state and not _OPTIONAL.match(name)],
        "the model has no place for": [n for n in unused if n not in fresh and not _OPTIONAL.match(n)],
    }
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise InputError(
            f"cannot load {label} into this {type(model).__name__}: {'; '.join(found)}. "
            "Use a checkpoint of the same family and size"
        )


def _part(name: str) -> str:
    """The same for one tensor in all the blocks of a stage, and for all tensors of the head or final norm."""
    if name.startswith(("head.", "norm.", "fc_norm.")):
        return name.partition(".")[0]
    return re.sub(r"blocks\.\d+\.", "blocks.*.", name)


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _kinds(names: Iterable[str]) -> str:
    """Short names for a report: an attention's part in any block, or else the module."""

    def kind(name: str) -> str:
        if found := re.search(r"attn\.(qkv\.bias|\w+)", name):
            return found[0]
        return re.sub(r"\.(weight|bias|running_\w+|num_batches_tracked)$", "", name)

    kinds = list(dict.fromkeys(map(kind, names)))
    return ", ".join(kinds[:10]) + (", ..." if len(kinds) > 10 else "")
