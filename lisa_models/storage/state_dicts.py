"""Finding a network's state dict in whatever a script saved, and putting a published one in our terms."""

import math
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.storage.repository import Repository
from lisa_models.storage.transformers_format import Layout, mlp_ratio, refuse_features, with_our_names

# The first convolution, in every layout that loads. What stands before it is the network's prefix.
_STEM = re.compile(
    r"((?:.+\.)??)(?:patch_embed1?\.proj|stages\.0\.downsample\.(?:proj|0)|downsample_layers\.0\.0"
    r"|(?:(?:vit|deit|dinov2|dinov2_with_registers|vision_model)\.)?"
    r"embeddings\.patch_embedding(?:s\.projection)?)\.weight"
)
# DDP, AveragedModel, torch.compile and FSDP add these, wherever in a model they are applied.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


Renames = list[tuple[str, str | Callable[[re.Match], str]]]

# Each layout is known by a pattern that only its keys match.
_LAYOUTS: dict[str, Renames] = {
    r"patch_embed1\.": [  # PVT counts its stages from 1
        (r"^patch_embed(\d)\.", lambda m: f"stages.{int(m[1]) - 1}.downsample."),
        (r"^block(\d)\.", lambda m: f"stages.{int(m[1]) - 1}.blocks."),
        (r"^cls_token$", "stages.3.cls_token"),
    ],
    r"layers\.0\.downsample\.": [  # Swin merges patches at the end of a stage, and timm at the start
        (r"^layers\.(\d)\.downsample\.", lambda m: f"layers.{int(m[1]) + 1}.downsample."),
        (r"^head\.(weight|bias)$", r"head.fc.\1"),
    ],
    r"downsample_layers\.": [  # BiFormer
        (r"^stages\.(\d)\.", r"stages.\1.blocks."),
        (r"^downsample_layers\.(\d)\.", r"stages.\1.downsample."),
        (r"\.attn\.qkv\.qkv\.", ".attn.qkv."),
        (r"\.attn\.wo\.", ".attn.proj."),
        (r"\.mlp\.0\.", ".mlp.fc1."),
        (r"\.mlp\.3\.", ".mlp.fc2."),
    ],
}
_RECOMPUTED = (".relative_position_index", ".attn_mask")
PYRAMID_TYPES = ("swin", "pvt")  # in transformers
# From transformers' names to the authors', which `translate` knows. What ViTs share is renamed before these.
_FROM_TRANSFORMERS: Renames = [
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"\.attn\.relative_position_bias\.", ".attn."),
    (r"^encoder\.patch_embeddings\.(\d)\.position_embeddings", lambda m: f"pos_embed{int(m[1]) + 1}"),
    (r"^encoder\.patch_embeddings\.\d\.cls_token", "cls_token"),
    (r"^encoder\.patch_embeddings\.(\d)\.", lambda m: f"patch_embed{int(m[1]) + 1}."),
    (r"^encoder\.block\.(\d)\.", lambda m: f"block{int(m[1]) + 1}."),
    (r"^blocks\.", "layers."),
    (r"^encoder\.layer_norm\.", "norm."),
    (r"\.layer_norm(?:_(\d))?\.", r".norm\1."),
    (r"\.projection\.", ".proj."),
    (r"\.sequence_reduction\.", ".sr."),
    (r"\.mlp\.dense(\d)\.", r".mlp.fc\1."),
]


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


def translate(state: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    """`state` under our names. `wanted`, the model's keys, says whether q, k and v are fused."""
    state = {name: tensor for name, tensor in state.items() if not name.endswith(_RECOMPUTED)}
    if any("embeddings.patch_embedding" in name for name in state):
        return with_our_names(state)
    if "block4.0.attn.positional_encoding" in state:  # FLatten-PVT saves a final norm that it never applies
        state = {name: tensor for name, tensor in state.items() if not name.startswith("norm.")}
    for mark, renames in _LAYOUTS.items():
        if any(re.match(mark, name) for name in state):
            for pattern, replacement in renames:
                state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    for name in list(state):
        if name.endswith(".attn.positional_encoding"):
            state |= _with_grid(name.replace("positional_encoding", "key_pos"), state.pop(name))
        elif stage := re.fullmatch(r"pos_embed(\d)", name):
            state |= _with_grid(f"stages.{int(stage[1]) - 1}.pos_embed", state.pop(name))
        elif name.endswith(".attn.scale"):
            state[name] = state[name].flatten()
    return _match_projections(state, wanted)


def _with_grid(name: str, table: Tensor) -> dict[str, Tensor]:
    """A flat `(1, n, C)` table as `(H, W, C)`. Published tables are square, after at most one class token."""
    rows = table.flatten(0, -2)
    side = math.isqrt(len(rows))
    prefix = len(rows) - side * side
    if prefix > 1:
        raise InputError(f"the {len(rows)} rows of the checkpoint's table for {name} are not a square grid")
    tables = {name: rows[prefix:].unflatten(0, (side, side))}
    return tables | ({f"{name}_prefix": rows[:prefix]} if prefix else {})


def _match_projections(state: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    """Softmax PVT keeps `q` apart from `kv`, and every other attention fuses them."""
    for name in list(state):
        if found := re.fullmatch(r"(.+\.attn)\.(?:q|qkv)\.(weight|bias)", name):
            q, kv, qkv = (f"{found[1]}.{part}.{found[2]}" for part in ("q", "kv", "qkv"))
            if name == q and kv in state and q not in wanted:
                state[qkv] = torch.cat([state.pop(q), state.pop(kv)])
            elif name == qkv and q in wanted:
                fused = state.pop(qkv)
                state[q], state[kv] = fused[: len(fused) // 3], fused[len(fused) // 3 :]
    return state


def read_pyramid(repository: Repository, config: dict[str, Any]) -> Layout:
    """A Swin or PVT in transformers' format. Its weights are read only once its config has passed."""
    name = str(repository)
    is_swin, activation = config["model_type"] == "swin", config.get("hidden_act", "gelu")
    eps = 1e-5 if is_swin else 1e-6
    stages = len(config.get("depths", range(4)))
    published = {
        "sequence_reduction_ratios": [2**s for s in reversed(range(stages))],
        "strides": config.get("patch_sizes", [4, 2, 2, 2]),
    }
    refuse_features(
        name,
        {
            "an absolute position table": config.get("use_absolute_embeddings"),
            f"the activation {activation!r}": activation not in ("gelu", "gelu_python"),
            f"a layer_norm_eps other than {eps}": config.get("layer_norm_eps", eps) != eps,
            **{
                f"{key} other than {value}": config.get(key, value) != value
                for key, value in published.items()
            },
        },
    )
    state = {
        re.sub(r"^(swin|pvt)\.", "", key).replace(".attention.self.", ".attention."): tensor
        for key, tensor in repository.read_weights().items()
    }
    state = with_our_names(state)
    for pattern, replacement in _FROM_TRANSFORMERS:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    family, options, weights = read_layout(name, state)
    if not is_swin:
        options["num_heads"] = config.get("num_attention_heads")
    return family, options, weights


def read_layout(name: str, state: dict[str, Tensor]) -> Layout:
    """A softmax pyramid's tensors say most of its layout, whoever saved them."""
    is_pvt = any(re.match(r"pos_embed1$|stages\.0\.pos_embed$", key) for key in state)
    weights = translate(state, _SplitProjections() if is_pvt else ())
    if any(key.endswith((".attn.scale", ".attn.dwc.weight")) for key in weights):
        raise InputError(
            f"{name} has a linear attention already, whose options a file does not record. Name its folder."
        )
    if "layers.0.blocks.0.attn.relative_position_bias_table" in weights:
        family, options = "swin", swin_options(weights)
    elif is_pvt:
        family, options = "pvt", _pvt_options(weights)
    elif "stages.0.blocks.0.attn.lepe.weight" in weights:
        family, options = "biformer", _biformer_options(weights)
    else:
        raise InputError(
            f"{name} is a file, and holds no Swin, PVT v1 or BiFormer. For a ViT, name the folder that holds "
            "it and its config.json."
        )
    if family != "biformer":  # built with qkv_bias=False
        for key in [key for key in weights if re.search(r"\.attn\.(q|kv|qkv)\.weight$", key)]:
            weights.setdefault(key.removesuffix("weight") + "bias", torch.zeros(len(weights[key])))
    return family, options, weights


class _SplitProjections:
    """Tells `translate` that the model keeps `q` apart from `kv`."""

    def __contains__(self, name: object) -> bool:
        return ".attn.q." in str(name)


def swin_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
    depths = _depths(weights)
    tables = [weights[f"layers.{s}.blocks.0.attn.relative_position_bias_table"] for s in range(len(depths))]
    return {
        "in_chans": channels,
        "num_classes": len(weights.get("head.fc.weight", ())),
        "patch_size": patch,
        "depths": depths,
        "embed_dim": width,
        "num_heads": [table.shape[1] for table in tables],
        "mlp_ratio": _mlp_ratio(weights, "layers.0"),
        "window_size": (math.isqrt(len(tables[0])) + 1) // 2,
    }


def _pvt_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    _, channels, patch, _ = weights["stages.0.downsample.proj.weight"].shape
    depths = _depths(weights)
    stages = [f"stages.{s}" for s in range(len(depths))]
    return {
        "img_size": [patch * side for side in weights["stages.0.pos_embed"].shape[:2]],
        "in_chans": channels,
        "num_classes": len(weights.get("head.weight", ())),
        "patch_size": patch,
        "depths": depths,
        "embed_dims": [weights[f"{stage}.pos_embed"].shape[2] for stage in stages],
        "mlp_ratios": [_mlp_ratio(weights, stage) for stage in stages],
        "class_token": f"{stages[-1]}.cls_token" in weights,
        "final_norm": "norm.weight" in weights,
    }


def _biformer_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    depths = _depths(weights)
    return {
        "in_chans": weights["stages.0.downsample.0.weight"].shape[1],
        "num_classes": len(weights.get("head.weight", ())),
        "depths": depths,
        "embed_dims": [len(weights[f"stages.{s}.blocks.0.norm1.weight"]) for s in range(len(depths))],
        "mlp_ratio": _mlp_ratio(weights, "stages.0"),
    }


def _depths(weights: dict[str, Tensor]) -> list[int]:
    found = (re.fullmatch(r"\w+\.(\d)\.blocks\.\d+\.norm1\.weight", key) for key in weights)
    stages = [int(match[1]) for match in found if match]
    return [stages.count(stage) for stage in sorted(set(stages))]


def _mlp_ratio(weights: dict[str, Tensor], stage: str) -> float:
    hidden, width = weights[f"{stage}.blocks.0.mlp.fc1.weight"].shape
    return mlp_ratio(width, hidden)
