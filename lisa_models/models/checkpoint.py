"""The one loader. It accounts for every tensor on both sides, and raises on any that it cannot explain."""

import logging
import math
import os
import re
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from timm.layers import resize_rel_pos_bias_table, to_2tuple
from timm.models import Eva, VisionTransformer, adapt_input_conv
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.position import resize_table
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import resize_flat_table
from lisa_models.storage.state_dicts import find_state_dict, match_projections, plain_state_dict, translate
from lisa_models.storage.stored import Stored, read_stored

_logger = logging.getLogger(__name__)

# What may differ between two models of one host: the head, its pool, the final norm, PVT's class token,
# and all of an attention layer but its projections (softmax BiFormer's last stage has no bias on `qkv`).
_OPTIONAL = re.compile(
    r"(head|attn_pool|norm|fc_norm)\.|stages\.\d\.(cls_token|pos_embed_prefix)$"
    r"|.+\.attn\.(qkv\.bias|(?!(q|kv|qkv|proj)\.))"
)
# Any other option may change what a model computes, and leave its tensors' shapes alone.
_HARMLESS_OPTIONS = (
    *("img_size", "in_chans", "num_classes", "drop_rate", "drop_path_rate", "proj_drop", "pos_embed_grid"),
    *("init_values", "mlp_ratio", "mlp_ratios", "dynamic_img_size"),
)
_AFTER_THE_BLOCKS = ("norm.", "fc_norm.", "attn_pool.", "head.", "head_dist.")
_GRID_TABLES = (".key_pos", ".pos_embed", "_bias.rows", "_bias.columns")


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
        source: a model folder, `hf-hub:NAME`, a checkpoint file, or what such a file holds.
        use_ema: prefer a training checkpoint's averaged weights, as timm does.
        prefix: take only the keys under it, such as `"backbone.model."` in one of our detectors.
    """
    backbone = getattr(model, "model", model)
    if not isinstance(backbone, Backbone):
        raise InputError(f"load_weights takes a lisa_* model, not a {type(model).__name__}")
    stored = Stored("the given weights", source) if isinstance(source, Mapping) else read_stored(source)
    return load_stored(backbone, stored, use_ema, prefix, logger)


def load_stored(
    model: Any,
    stored: Stored,
    use_ema: bool = True,
    prefix: str = "",
    logger: logging.Logger = _logger,
    added: Container[str] = (),
) -> LoadReport:
    """Into one of our models or one of timm's. `added` are the tensors of an attention put into timm's."""
    label, saved, target = stored.label, stored.options, model.state_dict()
    if isinstance(model, Backbone | VisionTransformer | Eva):
        state, is_ema = find_state_dict(stored.content, use_ema, prefix, label)
    else:  # whose first convolution has no name that we know
        state, is_ema = plain_state_dict(stored.content), False
    if isinstance(model, Backbone):
        if _shapes(state) != _shapes(target):  # what is left fresh or unused must be by the user's choice
            stored.refuse_disagreement()
        state = match_projections(translate(state), target)
        shared = target.keys() & state.keys()
        adapted = state | {name: _fit(name, state, target[name], model, saved) for name in shared}
    else:
        adapted = _fit_timms(state, model, stored)
    adapted = {name: tensor for name, tensor in adapted.items() if not _was_pruned(name, model)}
    shapes = _shapes(adapted)
    fitted = {name: adapted[name] for name, like in target.items() if shapes.get(name) == like.shape}
    resized = [name for name in fitted if fitted[name] is not state.get(name, fitted[name])]
    fresh = [name for name in target if name not in fitted]
    unused = [name for name in adapted if name not in fitted]
    if faults := _faults(model, adapted, fresh, unused, added):
        raise InputError(
            f"cannot load {label} into this {type(model).__name__}: {'; '.join(faults)}. "
            "Use a checkpoint of the same family and size"
        )

    model.load_state_dict(target | fitted)
    stored.pass_record_to(model)
    label += " (EMA)" if is_ema else ""
    has_head = any(name.startswith("head.") for name in fitted)
    others = other_options(saved, model.resolved_options(), has_head) if isinstance(model, Backbone) else ()
    report = LoadReport(label, tuple(fitted), tuple(resized), tuple(fresh), tuple(unused), others)
    drops_attention = any(".attn." in name for name in unused)
    is_warm_start = others or drops_attention or any(not name.startswith("head.") for name in fresh)
    logger.log(logging.WARNING if is_warm_start else logging.INFO, "%s", report)
    return report


def _shapes(state: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in state.items() if isinstance(tensor, Tensor)}


def _fit(name: str, state: dict[str, Tensor], like: Tensor, model: Backbone, saved: dict[str, Any]) -> Tensor:
    """`state[name]`, adapted to the model where only the image's size or channels differ."""
    tensor = state[name]
    if tensor.ndim != like.ndim:
        return tensor
    if name == "pos_embed":
        return _fit_flat_table(state, model, saved) if tensor.shape[2] == like.shape[2] else tensor
    if tensor.shape == like.shape:
        return tensor
    if name.endswith(_GRID_TABLES) and tensor.ndim == 3:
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
    candidates += [tuple(t.shape[:2]) for name, t in state.items() if name.endswith(".attn.key_pos")]
    candidates += [model.table_grid, (math.isqrt(max(cells, 0)),) * 2]
    grid = next((grid for grid in candidates if math.prod(grid) == cells > 0), None)
    return table if grid is None else model.resized_positions(table, grid, model.table_grid)


def _fit_timms(state: dict[str, Tensor], model: Any, stored: Stored) -> dict[str, Tensor]:
    """Only timm's ViTs are adapted: to another size, and from their publishers' key names."""
    if not isinstance(model, VisionTransformer | Eva):
        return state
    table, embed, target = state.get("pos_embed"), model.patch_embed, model.state_dict()
    if table is not None and table.ndim == 3 and (size := stored.options.get("img_size")):
        prefix = 0 if model.no_embed_class else model.num_prefix_tokens
        rows, columns = (side // patch for side, patch in zip(to_2tuple(size), embed.patch_size, strict=True))
        if rows * columns + prefix == table.shape[1]:  # timm would take the grid for a square
            table = resize_flat_table(table, (rows, columns), embed.grid_size, prefix, "bicubic_antialias")
            state = state | {"pos_embed": table}
    if _shapes(target).items() <= _shapes(state).items():
        return state
    family = Eva if isinstance(model, Eva) else VisionTransformer
    try:
        return sys.modules[family.__module__].checkpoint_filter_fn(state, model)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"cannot load {stored.label} into this {family.__name__}: {error}") from None


def _was_pruned(name: str, model: Any) -> bool:
    if isinstance(model, Backbone):
        level = re.match(rf"{model.levels_name}\.(\d+)\.", name)
        return model.is_pruned and level is not None and int(level[1]) >= len(model.reductions)
    block = re.match(r"blocks\.(\d+)\.", name) if isinstance(model, VisionTransformer | Eva) else None
    return block is not None and len(model.blocks) <= int(block[1]) < len(model.feature_info)  # never pruned


def other_options(saved: dict[str, Any], ours: dict[str, Any], has_head: bool) -> tuple[str, ...]:
    """As `name=value`, the `saved` options that would change what a model with `ours` computes."""
    harmless = _HARMLESS_OPTIONS + (() if has_head else ("global_pool", "fc_norm"))
    if {saved.get("attention"), ours["attention"]} == {"softmax", "landmark"}:
        harmless += ("attention",)  # landmark attention is made to run on softmax's weights
    compared = [name for name in saved if name in ours and name not in harmless]
    return tuple(f"{name}={saved[name]}" for name in compared if _plain(saved[name]) != _plain(ours[name]))


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _faults(
    model: Any, state: dict[str, Tensor], fresh: list[str], unused: list[str], added: Container[str]
) -> list[str]:
    """The differences that neither another head nor another attention explains."""

    def is_optional(name: str) -> bool:
        if isinstance(model, Backbone):
            return bool(_OPTIONAL.match(name))
        heads = model.pretrained_cfg.get("classifier") or ()
        is_head = any(name.startswith(f"{head}.") for head in ([heads] if isinstance(heads, str) else heads))
        return is_head or name in added or (name.startswith(_AFTER_THE_BLOCKS) and name not in fresh)

    parts = {_part(name) for name in state}
    # A hybrid ViT's softmax blocks have none of what its other blocks have.
    with_extras = {name.partition(".attn.")[0] for name in state if is_optional(name) and "qkv" not in name}
    absent = [name for name in fresh if name not in state]

    def was_lost(name: str) -> bool:
        block, in_attention, part = name.partition(".attn.")
        is_softmax_block = (
            in_attention and block.startswith("blocks.") and part != "qkv.bias" and block not in with_extras
        )
        return _part(name) in parts and not is_softmax_block

    faults = {
        # An optional part is left out whole. If some of it is there, the rest was lost.
        "it lacks": [name for name in absent if not is_optional(name) or was_lost(name)],
        "it has other shapes for": [name for name in fresh if name in state and not is_optional(name)],
        "the model has no place for": [n for n in unused if n not in fresh and not is_optional(n)],
    }
    return [f"{fault} {_some(names)}" for fault, names in faults.items() if names]


def _part(name: str) -> str:
    """The same for one tensor in all the blocks of a stage, and for all tensors of the head or final norm."""
    if name.startswith(("head.", "attn_pool.", "norm.", "fc_norm.")):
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
