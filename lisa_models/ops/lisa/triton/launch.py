"""The way into the GPU kernels: their operands, their order, and the plan that is tuned for them.

`operands` holds tensors and sizes by the kernels' names for them, and gains each buffer between two kernels.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from lisa_models.ops.lisa.operands import Sizes, Weights, weight_shapes
from lisa_models.ops.lisa.triton import sums
from lisa_models.ops.lisa.triton.backward import gather, sum_gradients, unmap, weigh
from lisa_models.ops.lisa.triton.convolution import sum_filter_gradients
from lisa_models.ops.lisa.triton.forward import measure, read_out, summarise
from lisa_models.ops.lisa.triton.layer import describe, empty_kept, kept_lengths
from lisa_models.ops.lisa.triton.plan import Plan, divide_up

SAMPLE_SIDE, SAMPLE_ELEMENTS = 32, 1 << 22  # in a tensor of the batch on which the kernels are timed
# A split of fewer tokens would move more bytes in its d × d sums than in its tokens.
SUMMARY_TOKENS = 256
NARROW, WIDE = sums.NARROW.value, sums.WIDE.value

_INTERPRETED = knobs.runtime.interpret
_GRADIENT_NAMES = tuple(f"grad_{name}" for name in Weights._fields)
_plans: dict[tuple[Any, ...], Plan] = {}
_one_at_a_time = threading.RLock()


def forward(qkv: Tensor, weights: Weights, sizes: Sizes, y: Tensor, norms: Tensor, state: Tensor) -> None:
    """Fill `y`, `norms` and `state`."""
    with torch.cuda.device_of(qkv):
        plan = _plan(qkv, weights, sizes, backward=False)
        _launch_forward(plan, sizes, _operands(plan, qkv, weights, sizes, norms, state, y=y))


def backward(
    grad_y: Tensor, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor
) -> tuple[Tensor, Weights]:
    """The gradients of `qkv` and of every weight."""
    with torch.cuda.device_of(qkv):
        plan = _plan(qkv, weights, sizes, backward=True)
        grad_y = _aligned(grad_y if grad_y.dtype == qkv.dtype else grad_y.to(qkv.dtype))
        operands = _operands(plan, qkv, weights, sizes, _aligned(norms), _aligned(state), grad_y=grad_y)
        return _gradients(plan, weights, sizes, operands)


def _launch_forward(plan: Plan, sizes: Sizes, operands: dict[str, Any]) -> None:
    layer, batch, tokens = plan.layer, sizes.batch, sizes.tokens
    heads, floats = batch * layer.HEADS, operands["vectors"].new_empty

    share, splits = plan.split(tokens, batch, waves=8, least=32)
    operands.update(share=share, key_splits=splits, partial_z=floats(batch * splits * layer.C))
    plan.launch(measure, 1 + batch * splits, operands)
    if layer.SUMMARIES:
        split = plan.split(tokens, heads, 2, SUMMARY_TOKENS)
        _sum_matrices(plan, summarise, 1, operands["summaries"], operands, split)
    plan.launch(read_out, heads * plan.rectangles(sizes), operands)


def _launch_backward(plan: Plan, sizes: Sizes, operands: dict[str, Any]) -> None:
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


def _aligned(x: Tensor) -> Tensor:
    """Dense, and at a multiple of 16 bytes, as the kernels are compiled to expect."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _operands(
    plan: Plan, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor, **more: Tensor
) -> dict[str, Any]:
    """`vectors` stands in for whatever is absent, which no kernel touches."""
    tokens = sizes.tokens
    floats, matrices = kept_lengths(plan.layer, sizes.batch, tokens)
    (vectors, z, norms), (gate, summaries) = norms.split_with_sizes(floats), state.split_with_sizes(matrices)
    operands: dict[str, Any] = {
        name: vectors if x is None else x.contiguous()
        for name, x in zip(Weights._fields, weights, strict=True)
    }
    if weights.alpha_logit is not None:
        operands["alpha"] = operands["alpha_logit"]
    if weights.hop_weights is not None:
        operands["hop_weights"] = _aligned(operands["hop_weights"])
    if weights.key_pos is not None:  # one load serves both tables, so they need one dtype
        grid = weights.key_pos
        prefix = grid if weights.key_pos_prefix is None else weights.key_pos_prefix
        if grid.dtype != prefix.dtype:
            grid, prefix = grid.float(), prefix.float()
        operands["key_pos"] = _aligned(grid)
        operands["key_pos_prefix"] = _aligned(prefix) if sizes.prefix else operands["key_pos"]
    operands.update(more, qkv=_aligned(qkv), batch=sizes.batch, tokens=tokens)
    operands.update(height=sizes.height, width=sizes.width, prefix=sizes.prefix)
    operands.update(vectors=vectors, z=z, norms=norms, gate=gate, summaries=summaries)
    return operands


def _gradients(
    plan: Plan, weights: Weights, sizes: Sizes, operands: dict[str, Any]
) -> tuple[Tensor, Weights]:
    named = weights._asdict().items()
    grads = Weights(*[None if x is None else torch.empty_like(operands[name]) for name, x in named])
    absent = operands["vectors"]
    operands.update(zip(_GRADIENT_NAMES, [absent if x is None else x for x in grads], strict=True))
    if grads.alpha_logit is not None:
        operands["grad_alpha"] = grads.alpha_logit
    if grads.key_pos_prefix is None:
        operands["grad_key_pos_prefix"] = operands["grad_key_pos"]
    operands["grad_qkv"] = torch.empty_like(operands["qkv"])
    _launch_backward(plan, sizes, operands)
    return operands["grad_qkv"], grads


def _plan(qkv: Tensor, weights: Weights, sizes: Sizes, backward: bool) -> Plan:
    layer, device = describe(qkv, weights, sizes), qkv.device
    key = (layer, device, backward, qkv.dtype, *[None if x is None else x.dtype for x in weights])
    fixed = _INTERPRETED or torch.are_deterministic_algorithms_enabled()
    plan = _plans.get((key, fixed))
    if plan is not None:
        return plan
    # Timing waits for the card, which a CUDA graph's capture forbids.
    fixed = fixed or (qkv.is_cuda and torch.cuda.is_current_stream_capturing())
    with _one_at_a_time:
        if (key, fixed) not in _plans:
            plan = Plan(layer, device)
            if not fixed:
                _tune(plan, qkv, weights, sizes, backward)
            _plans[key, fixed] = plan
        return _plans[key, fixed]


def _tune(plan: Plan, qkv: Tensor, weights: Weights, sizes: Sizes, backward: bool) -> None:
    """On a sample that fills the card, so that the choice does not hang on whichever size came first."""
    batch = max(SAMPLE_ELEMENTS // (SAMPLE_SIDE**2 * sizes.channels), 1)
    sizes = sizes._replace(batch=batch, height=SAMPLE_SIDE, width=SAMPLE_SIDE)
    generator, shapes = torch.Generator(qkv.device).manual_seed(0), weight_shapes(sizes)

    def like(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.new_empty(shape).uniform_(generator=generator)

    qkv, y = (like(qkv, (batch, sizes.tokens, count * sizes.channels)) for count in (3, 1))
    weights = Weights(
        **{name: like(x, shapes[name]) for name, x in weights._asdict().items() if x is not None}
    )
    norms, state = empty_kept(qkv, weights, sizes)
    operands = _operands(plan, qkv, weights, sizes, norms, state, y=y, grad_y=y)
    plan.is_tuning = True
    if backward:
        forward(qkv, weights, sizes, y, norms, state)
        _gradients(plan, weights, sizes, operands)
    else:
        _launch_forward(plan, sizes, operands)
    plan.is_tuning = False
