"""A copy of the teacher with another attention, started as near to softmax as that attention allows."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from lisa_models.convert.plan import Plan
from lisa_models.convert.teacher import Teacher
from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.models.origin import UNKNOWN_LICENCE
from lisa_models.pictures.sizes import size_text
from lisa_models.training.classifier import create_model

NOTABLE_GROWTH = 1.25


def choose_attention(name: str, options: dict[str, Any]) -> AttentionFactory:
    """Checks the attention and its options, which needs no teacher."""
    try:
        factory = AttentionFactory(name, options)
    except TypeError as error:
        raise InputError(f"{error}. Here the teacher decides all but the attention's options.") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    factory.use_defaults_from_softmax()
    return factory


def build_student(teacher: Teacher, plan: Plan, say: Callable[[str], None]) -> VisionTransformer:
    options = teacher.model.resolved_options() | {"img_size": plan.img_size[0], "blocks": plan.blocks}
    torch.manual_seed(plan.seed)
    student = create_model(
        teacher.model.pretrained_cfg["architecture"],
        options | choose_attention(plan.attention, plan.model_kwargs).options,
    )
    weights, own = teacher.model.state_dict(), student.state_dict()
    kept = {name: t for name, t in weights.items() if name in own and own[name].shape == t.shape}
    student.load_state_dict(kept, strict=False)
    if lost := sorted({_within_block(name) for name in weights.keys() - kept.keys()}):
        say(f"Warning: {plan.attention} attention has no place for the teacher's {', '.join(lost)}.")
    student.pretrained_cfg["license"] = teacher.licence or UNKNOWN_LICENCE + teacher.recorded_name()
    for index in changed_blocks(student):
        if start := getattr(student.blocks[index].attn, "start_from_softmax", None):
            with torch.no_grad():
                start()
    if warning := _growth_warning(teacher.model, student):
        say(warning)
    return student.eval().requires_grad_(False)


def changed_blocks(student: VisionTransformer) -> list[int]:
    return list(student.resolved_options().get("blocks") or range(len(student.blocks)))


def _growth_warning(teacher: VisionTransformer, student: VisionTransformer) -> str | None:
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
    size, patch = student.img_size, student.patch_size
    small = patch * max(1, min(teacher.img_size[0], min(size) // 4) // patch)
    return (
        f"{warning} are key tables, which grow with the smallest --img-size. Name a small size too, as in "
        f"--img-size {small},{size_text(size)}, or add --model-kwargs use_key_pos=False."
    )


def _within_block(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blocks.") else name
