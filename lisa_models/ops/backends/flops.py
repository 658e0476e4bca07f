"""The fused operators' cost, for `FlopCounterMode`: the matrix products and convolutions of `portable`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lisa_models.ops.operands import Weights
from lisa_models.ops.sizes import read_sizes


def count_fused_operators() -> None:
    register_flop_formula(torch.ops.lisa_models.attend, get_raw=True)(_forward)
    register_flop_formula(torch.ops.lisa_models.attend_backward, get_raw=True)(_backward)


def _forward(backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None, **_: Any) -> int:
    weights = Weights(*tensors)
    sizes = read_sizes(qkv, weights, layout)
    d = sizes.head_width
    each_token = d if sizes.hops else 0  # q · z
    if weights.fc1_weight is not None:
        each_token += 2 * d * d + sizes.hops * d
    if sizes.readouts:
        each_token += (1 + sizes.has_core + sizes.readouts) * d * d  # R v, R L and the read-outs
    walk = max(sizes.readouts - 1, 0) * d**3
    convolution = sizes.height * sizes.width * d * sizes.conv_size**2
    return 2 * sizes.batch * sizes.heads * (sizes.tokens * each_token + walk + convolution)


def _backward(
    backend: str, layout: list[int], grad_y: Tensor, norms: Tensor, state: Tensor, *inputs: Any, **_: Any
) -> int:
    return 2 * _forward(backend, layout, *inputs)  # each product has two operands
