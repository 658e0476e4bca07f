"""Translating the published hosts', FLatten's and transformers' state dicts into our keys and shapes."""

import math
import re
from collections.abc import Callable, Container

import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.storage.transformers_format import with_our_names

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
