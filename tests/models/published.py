"""Our state dicts under the names and shapes that the hosts' authors publish."""

import re

import torch


def renamed(state, *renames):
    for pattern, replacement in renames:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def with_flattens_shapes(state):
    state = {name: t.view(1, 1, -1) if name.endswith("scale") else t for name, t in state.items()}
    state = {
        name: t.flatten(0, 1)[None] if name.endswith(("key_pos", "pos_embed")) else t
        for name, t in state.items()
    }
    return renamed(state, ("key_pos$", "positional_encoding"))


def as_published_pvt(state):
    state = with_flattens_shapes(state)
    if "stages.3.cls_token" in state:
        table = [state.pop("stages.3.pos_embed_prefix")[None], state["stages.3.pos_embed"]]
        state["stages.3.pos_embed"] = torch.cat(table, dim=1)
    for name in [name for name in state if ".qkv." in name]:
        q, k, v = state.pop(name).chunk(3)
        state |= {name.replace("qkv", "q"): q, name.replace("qkv", "kv"): torch.cat([k, v])}
    parts = {"downsample": "patch_embed", "blocks": "block", "pos_embed": "pos_embed"}
    return renamed(
        state, ("stages.3.cls", "cls"), (r"stages\.(\d)\.(\w+)", lambda m: f"{parts[m[2]]}{int(m[1]) + 1}")
    )


def as_published_swin(state):
    buffers = {
        "layers.0.blocks.1.attn_mask": torch.ones(1),
        "layers.0.blocks.1.attn.relative_position_index": torch.ones(1),
    }
    earlier = (r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample")
    return renamed(with_flattens_shapes(state), earlier, ("head.fc", "head")) | buffers


def as_published_biformer(state):
    return renamed(
        state,
        (r"stages\.(\d)\.downsample", r"downsample_layers.\1"),
        (r"\.blocks", ""),
        (r"(stages\.[012]\.\d\.attn)\.qkv", r"\1.qkv.qkv"),
        (r"(stages\.[012]\.\d\.attn)\.proj", r"\1.wo"),
        ("fc1", "0"),
        ("fc2", "3"),
    )
