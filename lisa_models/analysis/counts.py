"""Parameters and multiply-accumulates (MACs), attention products included."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lisa_models.loading.opening import input_size_of
from lisa_models.models.backbone import Backbone
from lisa_models.ops.dispatch import use_backend

MACS_PER_NORMALISED_VALUE = 5  # fvcore's convention, which most of the paper's Table 1 follows


@dataclass(frozen=True)
class Counts:
    parameters: int
    products: int  # MACs of linear layers, convolutions and attention
    normalised_values: int  # inputs to LayerNorm

    @property
    def macs(self) -> int:
        return self.products + MACS_PER_NORMALISED_VALUE * self.normalised_values


def count(module: nn.Module, shape: tuple[int, ...], *arguments: Any) -> Counts:
    """The cost of `module(x, *arguments)` for an `x` of `shape`. Runs on the meta device, at any size."""
    elementwise_products, normalised_values = [], []

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(layer, nn.LayerNorm):
            normalised_values.append(inputs[0].numel())
        elif extra_products := getattr(layer, "extra_products", None):  # those that the counter misses
            elementwise_products.append(extra_products(*inputs))

    # Detached, as the counter fails on a view of a parameter, such as an attention pool's query.
    named = (*module.named_parameters(), *module.named_buffers())
    tensors = {name: tensor.detach().to("meta") for name, tensor in named}
    x = torch.empty(shape, device="meta", dtype=next(module.parameters(), torch.empty(0)).dtype)
    hooks = [layer.register_forward_pre_hook(observe) for layer in module.modules()]
    try:
        with torch.no_grad(), use_backend("portable"), FlopCounterMode(display=False) as counter:
            torch.func.functional_call(module, tensors, (x, *arguments))
    finally:
        for hook in hooks:
            hook.remove()
    products = counter.get_total_flops() // 2 + sum(elementwise_products)
    return Counts(sum(p.numel() for p in module.parameters()), products, sum(normalised_values))


def count_model(model: Any) -> Counts:
    """The cost of one image of the size that `model` was built for.

    The blocks of a level cost the same unless their windows or attentions differ, so one of each kind is run.
    """
    hollow = copy.deepcopy(model).to("meta").eval()
    if not isinstance(model, Backbone):
        return count(hollow, (1, *input_size_of(model)))
    parts: list[tuple[int, Counts]] = []
    owners = [hollow] if hasattr(hollow, "blocks") else hollow.levels()
    for owner, grid, level in zip(owners, hollow.grids(), hollow.feature_info, strict=False):
        prefix = hollow.num_prefix_tokens if owner is owners[-1] else 0
        shape = (1, prefix + grid[0] * grid[1], level["num_chs"])
        kinds = [(getattr(block, "shift", 0), repr(block.attn)) for block in owner.blocks]
        parts += [(kinds.count(k), count(owner.blocks[kinds.index(k)], shape, grid)) for k in set(kinds)]
        owner.blocks = nn.ModuleList()
    parts.append((1, count(hollow, (1, model.in_chans, *model.img_size))))
    return Counts(
        sum(p.numel() for p in model.parameters()),
        sum(copies * part.products for copies, part in parts),
        sum(copies * part.normalised_values for copies, part in parts),
    )
