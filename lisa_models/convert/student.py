"""A copy of the teacher with another attention, started as near to softmax as that attention allows."""

from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.convert.plan import Plan
from lisa_models.convert.teacher import Teacher
from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTION_OPTIONS
from lisa_models.layers.focused import FocusedLayer
from lisa_models.training.classifier import create_model

# On DINOv2, this fits a block more closely than the paper's 3, or 1.
FOCUS_POWER = 2


def build_student(teacher: Teacher, plan: Plan) -> Any:
    if unknown := [name for name in plan.model_kwargs if name not in ATTENTION_OPTIONS]:
        raise InputError(
            f"{unknown[0]} cannot be a model option here, as the teacher decides all but the attention's: "
            f"{', '.join(ATTENTION_OPTIONS)}."
        )
    options = teacher.model.resolved_options() | {"attention": plan.attention, "img_size": plan.img_size[0]}
    if plan.attention in ("lisa", "flatten"):
        options["focus_power"] = FOCUS_POWER
    torch.manual_seed(plan.seed)
    student = create_model(teacher.model.pretrained_cfg["architecture"], options | plan.model_kwargs)
    student.load_state_dict(teacher.model.state_dict(), strict=False)
    student.pretrained_cfg["license"] = teacher.licence or f"that of {teacher.name}"
    for block in student.blocks:
        _start_near_one_hop(block.attn)
    return student.eval().requires_grad_(False)


@torch.no_grad()
def centre_keys(block: Any, tokens: Tensor) -> None:
    """Softmax ignores an offset that all keys share, so the teacher's is arbitrary. A ReLU does not."""
    if isinstance(block.attn, FocusedLayer):
        weight, bias = block.attn.qkv.weight.chunk(3)[1], block.attn.qkv.bias.chunk(3)[1]
        bias.copy_(-weight @ block.norm1(tokens).flatten(0, 1).mean(0))


@torch.no_grad()
def _start_near_one_hop(layer: Any) -> None:
    for module in layer.modules():
        if isinstance(module, nn.Conv2d):
            for parameter in module.parameters():
                parameter.zero_()
    if getattr(layer, "gate", None) is not None:
        layer.gate.fc2.bias[1] = 2.0
    if isinstance(layer, FocusedLayer):  # focusing sharpens the local softmax, so q and k start shorter
        for parameter in layer.qkv.parameters():
            parameter[: 2 * layer.dim] *= 0.5
