"""Finding a network's state dict in whatever a script saved, and putting a published one in our terms."""

import math
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from lisa_models.errors import InputError

Renames = list[tuple[str, str | Callable[[re.Match], str]]]
# The family, as in our models' names; the options of its class; and the tensors under our names.
Layout = tuple[str, dict[str, Any], dict[str, Tensor]]

# The first convolution, in every layout that loads. What stands before it is the network's prefix.
_STEM = re.compile(
    r"((?:.+\.)??)(?:patch_embed1?\.proj|stages\.0\.downsample\.(?:proj|0)|downsample_layers\.0\.0"
    r"|(?:(?:vit|deit|dinov2|dinov2_with_registers|vision_model)\.)?"
    r"embeddings\.patch_embedding(?:s\.projection)?)\.weight"
)
# DDP, AveragedModel, torch.compile and FSDP add these, wherever in a model they are applied.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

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
# In transformers, for pretraining or for text. None of the classifiers that we take reads the pooler.
_UNUSED = ("embeddings.mask_token", "embeddings.position_ids", "pooler.", "decoder.", "text_model.", "logit_")
_BASE_MODEL = r"^(vit|deit|dinov2|dinov2_with_registers|vision_model|swin|pvt)\."
# Both the names that are published, and those that transformers 5 gives its modules.
_FROM_TRANSFORMERS: Renames = [
    (r"^embeddings\.patch_embedding(s\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.position_embedding(s|\.weight)$", "pos_embed"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^embeddings\.(register_tokens|distillation_token)$", "reg_token"),
    (r"^head\.probe$", "attn_pool.latent"),
    (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
    (r"^head\.attention\.out_proj\.", "attn_pool.proj."),
    (r"^head\.layernorm\.", "attn_pool.norm."),
    (r"^head\.", "attn_pool."),
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"\.(attention\.attention|attention\.self|attention|self_attn)\.", ".attn."),
    (r"\.attn\.(output\.dense|o_proj|out_proj)\.", ".attn.proj."),
    (r"\.attn\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1$", r".ls\1.gamma"),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^classifier\.", "head."),
]
# What its Swin and PVT need besides.
PYRAMID_RENAMES: Renames = [
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"\.attn\.relative_position_bias\.", ".attn."),
    (r"^encoder\.patch_embeddings\.(\d)\.position_embeddings", lambda m: f"pos_embed{int(m[1]) + 1}"),
    (r"^encoder\.patch_embeddings\.(\d)\.cls_token", r"stages.\1.cls_token"),
    (r"^encoder\.patch_embeddings\.(\d)\.", r"stages.\1.downsample."),
    (r"^encoder\.block\.(\d)\.", r"stages.\1.blocks."),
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


def renamed(state: dict[str, Tensor], renames: Renames) -> dict[str, Tensor]:
    for pattern, replacement in renames:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def translate(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A published `state` under our names."""
    state = {name: tensor for name, tensor in state.items() if not name.endswith(_RECOMPUTED)}
    if any("embeddings.patch_embedding" in name for name in state):
        return with_our_names(state)
    if "block4.0.attn.positional_encoding" in state:  # FLatten-PVT saves a final norm that it never applies
        state = {name: tensor for name, tensor in state.items() if not name.startswith("norm.")}
    for mark, renames in _LAYOUTS.items():
        if any(re.match(mark, name) for name in state):
            state = renamed(state, renames)
    for name in list(state):
        if name.endswith(".attn.positional_encoding"):
            state |= _with_grid(name.replace("positional_encoding", "key_pos"), state.pop(name))
        elif stage := re.fullmatch(r"pos_embed(\d)", name):
            state |= _with_grid(f"stages.{int(stage[1]) - 1}.pos_embed", state.pop(name))
        elif name.endswith(".attn.scale"):
            state[name] = state[name].flatten()
    return state


def with_our_names(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the names of transformers."""
    weights = renamed(state, [(_BASE_MODEL, "")])
    weights = {name: t.float() for name, t in weights.items() if t.numel() and not name.startswith(_UNUSED)}
    weights = renamed(weights, _FROM_TRANSFORMERS)
    for name in list(weights):
        if ".attn.q." in name:
            parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
            if all(part in weights for part in parts):
                weights[name.replace(".q.", ".qkv.")] = torch.cat([weights.pop(part) for part in parts])
        elif name.startswith("attn_pool.qkv."):
            q, *kv = weights.pop(name).chunk(3)
            weights |= {name.replace("qkv", "q"): q, name.replace("qkv", "kv"): torch.cat(kv)}
    if "pos_embed" in weights and weights["pos_embed"].ndim == 2:
        weights["pos_embed"] = weights["pos_embed"][None]
    # DINOv2's class token has a position and its registers have none, so the token takes its position in.
    if any(name.endswith("register_tokens") for name in state) and {"cls_token", "pos_embed"} <= set(weights):
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def _with_grid(name: str, table: Tensor) -> dict[str, Tensor]:
    """A flat `(1, n, C)` table as `(H, W, C)`. Published tables are square, after at most one class token."""
    rows = table.flatten(0, -2)
    side = math.isqrt(len(rows))
    prefix = len(rows) - side * side
    if prefix > 1:
        raise InputError(f"the {len(rows)} rows of the checkpoint's table for {name} are not a square grid")
    tables = {name: rows[prefix:].unflatten(0, (side, side))}
    return tables | ({f"{name}_prefix": rows[:prefix]} if prefix else {})


def match_projections(state: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    """Softmax PVT keeps `q` apart from `kv`, and every other attention fuses them. `wanted` says which."""
    state = dict(state)
    for name in list(state):
        if found := re.fullmatch(r"(.+\.attn)\.(?:q|qkv)\.(weight|bias)", name):
            q, kv, qkv = (f"{found[1]}.{part}.{found[2]}" for part in ("q", "kv", "qkv"))
            if name == q and kv in state and q not in wanted:
                state[qkv] = torch.cat([state.pop(q), state.pop(kv)])
            elif name == qkv and q in wanted:
                fused = state.pop(qkv)
                state[q], state[kv] = fused[: len(fused) // 3], fused[len(fused) // 3 :]
    return state


def read_layout(name: str, state: dict[str, Tensor]) -> Layout:
    """A softmax pyramid's tensors say most of its layout, whoever saved them."""
    weights = translate(state)
    if any(key.endswith((".attn.scale", ".attn.dwc.weight")) for key in weights):
        raise InputError(
            f"{name} has a linear attention already, whose options a file does not record. Name its folder."
        )
    if "layers.0.blocks.0.attn.relative_position_bias_table" in weights:
        return "swin", swin_options(weights), with_qkv_biases(weights)
    if "stages.0.pos_embed" in weights:
        return "pvt", _pvt_options(weights), with_qkv_biases(weights)
    if "stages.0.blocks.0.attn.lepe.weight" in weights:
        return "biformer", _biformer_options(weights), weights
    raise InputError(
        f"{name} is a file, and holds no Swin, PVT v1 or BiFormer. For a ViT, name the folder that holds "
        "it and its config.json."
    )


def with_qkv_biases(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our softmax attentions have these, which are zero for a model that was built with `qkv_bias=False`."""
    projections = [key for key in weights if re.search(r"\.attn\.(q|kv|qkv)\.weight$", key)]
    zeros = {key.removesuffix("weight") + "bias": torch.zeros(len(weights[key])) for key in projections}
    return zeros | weights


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
        "mlp_ratio": mlp_ratio(weights, "layers.0."),
        "window_size": (math.isqrt(len(tables[0])) + 1) // 2,
    }


def _pvt_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    _, channels, patch, _ = weights["stages.0.downsample.proj.weight"].shape
    depths = _depths(weights)
    stages = [f"stages.{s}." for s in range(len(depths))]
    return {
        "img_size": [patch * side for side in weights["stages.0.pos_embed"].shape[:2]],
        "in_chans": channels,
        "num_classes": len(weights.get("head.weight", ())),
        "patch_size": patch,
        "depths": depths,
        "embed_dims": [weights[f"{stage}pos_embed"].shape[2] for stage in stages],
        "mlp_ratios": [mlp_ratio(weights, stage) for stage in stages],
        "class_token": f"{stages[-1]}cls_token" in weights,
        "final_norm": "norm.weight" in weights,
    }


def _biformer_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    depths = _depths(weights)
    return {
        "in_chans": weights["stages.0.downsample.0.weight"].shape[1],
        "num_classes": len(weights.get("head.weight", ())),
        "depths": depths,
        "embed_dims": [len(weights[f"stages.{s}.blocks.0.norm1.weight"]) for s in range(len(depths))],
        "mlp_ratio": mlp_ratio(weights, "stages.0."),
    }


def _depths(weights: dict[str, Tensor]) -> list[int]:
    found = (re.fullmatch(r"\w+\.(\d)\.blocks\.\d+\.norm1\.weight", key) for key in weights)
    stages = [int(match[1]) for match in found if match]
    return [stages.count(stage) for stage in sorted(set(stages))]


def mlp_ratio(weights: dict[str, Tensor], stage: str = "") -> float:
    """The ratio that gives the first block's MLP its width, although a block rounds its product down."""
    hidden, width = weights[f"{stage}blocks.0.mlp.fc1.weight"].shape
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)
