"""The order of the kernels, and the buffers between them. `operands` gains each under the kernels' name."""

from typing import Any

import torch
from torch import Tensor

from lisa_models.ops.lisa.operands import Sizes
from lisa_models.ops.lisa.triton import sums
from lisa_models.ops.lisa.triton.backward import gather, sum_gradients, unmap, weigh
from lisa_models.ops.lisa.triton.convolution import sum_filter_gradients
from lisa_models.ops.lisa.triton.forward import measure, read_out, summarise
from lisa_models.ops.lisa.triton.plan import Plan, divide_up

# A split of fewer tokens would move more bytes in its d × d sums than in its tokens.
SUMMARY_TOKENS = 256
NARROW, WIDE = sums.NARROW.value, sums.WIDE.value


def forward(plan: Plan, sizes: Sizes, operands: dict[str, Any]) -> None:
    layer, batch, tokens = plan.layer, sizes.batch, sizes.tokens
    heads, floats = batch * layer.HEADS, operands["vectors"].new_empty

    share, splits = plan.split(tokens, batch, waves=8, least=32)
    operands.update(share=share, key_splits=splits, partial_z=floats(batch * splits * layer.C))
    plan.launch(measure, 1 + batch * splits, operands)
    if layer.SUMMARIES:
        _sum_matrices(
            plan, summarise, 1, operands["summaries"], operands, plan.split(tokens, heads, 2, SUMMARY_TOKENS)
        )
    plan.launch(read_out, heads * plan.rectangles(sizes), operands)


def backward(plan: Plan, sizes: Sizes, operands: dict[str, Any]) -> None:
    layer, batch, tokens, absent = plan.layer, sizes.batch, sizes.tokens, operands["vectors"]
    heads, rectangles, floats = batch * layer.HEADS, plan.rectangles(sizes), absent.new_empty
    grad_summaries = torch.empty_like(operands["summaries"])

    operands.update(planes=floats(heads * layer.PLANES * tokens), alpha_parts=heads * rectangles)
    operands["partial_alpha"] = floats(heads * rectangles)
    plan.launch(weigh, heads * rectangles, operands)

    share, splits = plan.split(tokens, heads, 1, SUMMARY_TOKENS)
    operands.update(grad_summaries=grad_summaries, gate_parts=heads * splits)
    operands["partial_gate"] = floats(heads * splits * layer.GATE_STRIDE)
    if layer.SUMMARIES or layer.GATED:
        _sum_matrices(plan, sum_gradients, 1 + layer.GATED, grad_summaries, operands, (share, splits))

    operands["grad_features"] = grad_summaries.new_empty(batch * tokens * 2 * layer.C)
    operands.update(partial_z=floats(batch * rectangles * layer.C), grad_z=floats(batch * layer.C))
    plan.launch(gather, 3 * heads * rectangles, operands)
    if layer.SUMMARIES:
        totals = {"partial": operands["partial_z"], "totals": operands["grad_z"], "parts": rectangles}
        plan.launch(sums.add_up_z, batch * divide_up(layer.C, NARROW), totals)

    share, splits = plan.split(tokens, batch, waves=8, least=32)
    operands.update(share=share, scale_parts=batch * splits, partial_scale=floats(batch * splits * layer.C))
    plan.launch(unmap, batch * splits, operands)

    operands.update(partial_conv=absent, conv_parts=0)
    if layer.SIZE:
        share, splits = plan.split(sizes.height * sizes.width, heads, waves=2, least=64)
        parts = batch * splits * layer.C // layer.FILTERS
        partial = floats(parts * layer.FILTERS * (layer.SIZE**2 + 1))
        operands.update(share=share, conv_parts=parts, partial_conv=partial)
        plan.launch(sum_filter_gradients, heads * splits * layer.SIZE, operands)
    table_programs = divide_up(tokens, layer.TABLE_ROWS) if layer.TABLE else 0
    plan.launch(sums.add_up_weights, sums.small_weight_programs(layer) + table_programs, operands)


def _sum_matrices(
    plan: Plan, kernel: Any, jobs: int, totals: Tensor, operands: dict[str, Any], split: tuple[int, int]
) -> None:
    """Launch a kernel that sums d × d matrices over tokens, and add up its splits if there are several."""
    (share, splits), absent, count = split, operands["vectors"], totals.numel()
    partial = absent.new_empty(count * splits) if splits > 1 else absent
    operands.update(share=share, partial_summaries=partial)
    plan.launch(kernel, jobs * operands["batch"] * plan.layer.HEADS * splits, operands)
    if count:
        programs = count // WIDE if splits > 1 else 0
        plan.launch(sums.add_up_summaries, programs, {"partial": partial, "totals": totals, "parts": splits})
