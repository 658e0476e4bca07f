"""A copy of the teacher with another attention, started as near to softmax as that attention allows."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lisa_models.convert.plan import Plan
from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.position import resize_table
from lisa_models.loading.encoder import is_pyramid
from lisa_models.loading.names import recorded_name
from lisa_models.loading.opening import Opened, create_model
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import Block
from lisa_models.models.lisa_biformer import RoutedAttention
from lisa_models.models.lisa_pvt import ReducedAttention
from lisa_models.models.lisa_swin import PUBLISHED_WINDOW
from lisa_models.pictures.sizes import size_text
from lisa_models.storage.folder_config import UNKNOWN_LICENCE

NOTABLE_GROWTH = 1.25
PYRAMID_FOCUS_POWER = 1  # which fitted a block of Swin-T more closely than 2, or the paper's 3
HEAD_WIDTH = 32  # of a pyramid's linear stages
_LAYOUT = ("linear_stages", "window_size", "num_heads")  # what `--model-kwargs` may change of a pyramid
# No linear stage has these.
_OF_SOFTMAX = (".relative_position_bias_table", ".cls_token", ".pos_embed_prefix")


def choose_attention(name: str, options: dict[str, Any]) -> AttentionFactory:
    """Checks the attention and its options, which needs no teacher."""
    try:
        factory = AttentionFactory(name, {key: value for key, value in options.items() if key not in _LAYOUT})
    except TypeError as error:
        raise InputError(f"{error}. Here the teacher decides all but the attention's options.") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    factory.use_defaults_from_softmax()
    return factory


def build_student(teacher: Opened, plan: Plan, say: Callable[[str], None]) -> Backbone:
    name = teacher.model.pretrained_cfg["architecture"]
    attention = choose_attention(plan.attention, plan.model_kwargs)
    options = attention.options
    if is_pyramid(teacher.model):
        layout = _pyramid_layout(teacher.model, plan, attention)
        if "focus_power" in options and "focus_power" not in plan.model_kwargs:
            options["focus_power"] = PYRAMID_FOCUS_POWER
    else:
        layout = _vit_layout(teacher.model, plan)
    torch.manual_seed(plan.seed)
    student = create_model(name, layout | {"img_size": plan.img_size[0]} | options)
    student.pretrained_cfg["license"] = teacher.licence or UNKNOWN_LICENCE + recorded_name(teacher.name)
    student.trained_on = teacher.trained_on  # which it has learnt through the teacher's weights
    if lost := _inherit(teacher.model, student):
        say(f"Warning: {plan.attention} attention has no place for the teacher's {', '.join(lost)}.")
    if warning := _growth_warning(teacher.model, student):
        say(warning)
    return student.eval().requires_grad_(False)


def _vit_layout(teacher: Backbone, plan: Plan) -> dict[str, Any]:
    if given := [name for name in _LAYOUT if name in plan.model_kwargs]:
        raise InputError(
            f"{given[0]} is for pyramids, and this teacher is a ViT. --blocks chooses its blocks."
        )
    return teacher.resolved_options() | {"blocks": plan.blocks}


def _pyramid_layout(teacher: Backbone, plan: Plan, attention: AttentionFactory) -> dict[str, Any]:
    """The teacher's, except that linear stages have the heads, the reach and the pool of our own models."""
    if plan.blocks is not None:
        raise InputError(
            "--blocks is for ViTs. Choose a pyramid's stages, as in --model-kwargs linear_stages=[0,1]."
        )
    options, given = teacher.resolved_options(), {k: v for k, v in plan.model_kwargs.items() if k in _LAYOUT}
    if plan.attention == "softmax":
        return options | given
    if attention.follows_softmax:
        raise InputError(
            f"{plan.attention} attention stands in for a ViT's softmax, and this teacher is a pyramid. "
            "Leave out --attention to get LiSA."
        )
    stages = range(len(options["depths"]))
    linear = given.get("linear_stages") or stages
    linear = linear if isinstance(linear, list | tuple | range) else stages  # which the model refuses by name
    layout = options | given
    if "window_size" in options and "window_size" not in given:
        if len(linear) < len(stages) and (window := options["window_size"]) not in (None, PUBLISHED_WINDOW):
            raise InputError(
                f"softmax stages beside global ones have windows of {PUBLISHED_WINDOW}, and this "
                f"teacher's are {window}. Leave out linear_stages, or add window_size={window}."
            )
        layout["window_size"] = None
    if "embed_dims" in options and "num_heads" not in given:  # Swin's are 32 wide already
        layout["num_heads"] = list(options["num_heads"])
        for stage, width in enumerate(options["embed_dims"]):
            if stage in linear and width % HEAD_WIDTH == 0:
                layout["num_heads"][stage] = width // HEAD_WIDTH
    if "n_win" in options and all(stage in linear for stage in stages[:-1]):
        layout["n_win"] = None
    if options.get("class_token") and stages[-1] in linear:
        layout |= {"class_token": False, "global_pool": "avg" if options["global_pool"] else ""}
    return layout


@torch.no_grad()
def _inherit(teacher: Backbone, student: Backbone) -> list[str]:
    """Copy the teacher's weights, and adapt them. Returns the names of any that should have had a place."""
    weights, own = teacher.state_dict(), student.state_dict()
    for name, tensor in weights.items():
        if name.endswith(".pos_embed") and name in own:  # PVT's tables follow the size
            weights[name] = resize_table(tensor, own[name].shape[:2])
    for path, module in teacher.named_modules():
        if isinstance(module, ReducedAttention) and f"{path}.kv.weight" not in own:
            for name in module.state_dict(prefix=f"{path}."):
                if not name.startswith(f"{path}.proj."):
                    del weights[name]
            weights |= {f"{path}.qkv.{part}": tensor for part, tensor in _without_reduction(module).items()}
    kept = {name: t for name, t in weights.items() if name in own and own[name].shape == t.shape}
    student.load_state_dict(kept, strict=False)
    for path, block in student.named_modules():
        if isinstance(block, Block):
            _start(block.attn, teacher.get_submodule(f"{path}.attn"))
    lost = weights.keys() - kept.keys()
    return sorted({_within_block(name) for name in lost if not name.endswith(_OF_SOFTMAX)})


def _start(layer: Any, original: Any) -> None:
    if hasattr(layer, "start_from_softmax"):
        layer.start_from_softmax()
    # Routed attention has this very convolution, which was just silenced. The last stage's differs.
    lepe = getattr(layer, "lepe", None) if isinstance(original, RoutedAttention) else None
    if lepe is not None and lepe.weight.shape == original.lepe.weight.shape:
        lepe.load_state_dict(original.lepe.state_dict())


def _without_reduction(layer: ReducedAttention) -> dict[str, Tensor]:
    """The `qkv` that gives each token the key and value of a patch that is filled with that token."""
    weight, bias = layer.kv.weight, layer.kv.bias
    if layer.sr is not None:
        sr: Any = layer.sr
        norm: Any = layer.norm
        reduction = torch.cat([sr.weight.sum((2, 3)), sr.bias[:, None]], dim=1)
        reduction = reduction - reduction.mean(0)
        # The norm divides by a deviation that is about this, as the tokens were normalised before.
        reduction = reduction / (reduction.square().sum(1).mean() + norm.eps).sqrt() * norm.weight[:, None]
        weight, bias = weight @ reduction[:, :-1], weight @ (reduction[:, -1] + norm.bias) + bias
    return {"weight": torch.cat([layer.q.weight, weight]), "bias": torch.cat([layer.q.bias, bias])}


def _growth_warning(teacher: Backbone, student: Backbone) -> str | None:
    before, after = (sum(tensor.numel() for tensor in model.parameters()) for model in (teacher, student))
    if after < NOTABLE_GROWTH * before:
        return None
    added: Counter[str] = Counter()
    for name, tensor in student.named_parameters():
        added[_within_block(name)] += tensor.numel()
    for name, tensor in teacher.named_parameters():
        added[_within_block(name)] -= tensor.numel()
    name, count = added.most_common(1)[0]
    warning = (
        f"Warning: the student has {after / before:.1f} times its teacher's parameters, and {count:,} of them"
    )
    if name != "attn.key_pos":
        return f"{warning} are in {name}."
    size, patch = student.img_size, student.reductions[-1]
    small = patch * max(1, min(teacher.img_size[0], min(size) // 4) // patch)
    return (
        f"{warning} are key tables, which grow with the smallest --img-size. Name a small size too, as in "
        f"--img-size {small},{size_text(size)}, or add --model-kwargs use_key_pos=False."
    )


def _within_block(name: str) -> str:
    return re.sub(r".*blocks\.\d+\.", "", name)
