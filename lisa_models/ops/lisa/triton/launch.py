"""The way into the GPU kernels: their operands, and the plan that is tuned for them."""

import threading
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from lisa_models.ops.lisa.operands import Sizes, Weights, weight_shapes
from lisa_models.ops.lisa.triton import passes
from lisa_models.ops.lisa.triton.layer import describe, kept_lengths
from lisa_models.ops.lisa.triton.limits import empty_kept
from lisa_models.ops.lisa.triton.plan import Plan

SAMPLE_SIDE, SAMPLE_ELEMENTS = 32, 1 << 22  # in a tensor of the batch on which the kernels are timed

_INTERPRETED = knobs.runtime.interpret
_plans: dict[tuple[Any, ...], Plan] = {}
_one_at_a_time = threading.RLock()


def forward(qkv: Tensor, weights: Weights, sizes: Sizes, y: Tensor, norms: Tensor, state: Tensor) -> None:
    """Fill `y`, `norms` and `state`."""
    with torch.cuda.device_of(qkv):
        plan = _plan(qkv, weights, sizes, backward=False)
        passes.forward(plan, sizes, _operands(plan, qkv, weights, sizes, norms, state, y=y))


def backward(
    grad_y: Tensor, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor
) -> tuple[Tensor, Weights]:
    """The gradients of `qkv` and of every weight."""
    with torch.cuda.device_of(qkv):
        plan = _plan(qkv, weights, sizes, backward=True)
        grad_y = _aligned(grad_y if grad_y.dtype == qkv.dtype else grad_y.to(qkv.dtype))
        operands = _operands(plan, qkv, weights, sizes, _aligned(norms), _aligned(state), grad_y=grad_y)
        return _gradients(plan, weights, sizes, operands)


def _aligned(x: Tensor) -> Tensor:
    """Dense, and at a multiple of 16 bytes, as the kernels are compiled to expect."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _operands(
    plan: Plan, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor, **more: Tensor
) -> dict[str, Any]:
    """By the kernels' names for them. `vectors` stands in for whatever is absent, which no kernel touches."""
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


_GRADIENT_NAMES = tuple(f"grad_{name}" for name in Weights._fields)


def _gradients(
    plan: Plan, weights: Weights, sizes: Sizes, operands: dict[str, Any]
) -> tuple[Tensor, Weights]:
    grads = Weights(
        *[
            None if x is None else torch.empty_like(operands[name])
            for name, x in zip(Weights._fields, weights, strict=True)
        ]
    )
    absent = operands["vectors"]
    operands.update(zip(_GRADIENT_NAMES, [absent if x is None else x for x in grads], strict=True))
    if grads.alpha_logit is not None:
        operands["grad_alpha"] = grads.alpha_logit
    if grads.key_pos_prefix is None:
        operands["grad_key_pos_prefix"] = operands["grad_key_pos"]
    operands["grad_qkv"] = torch.empty_like(operands["qkv"])
    passes.backward(plan, sizes, operands)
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
        passes.forward(plan, sizes, operands)
    plan.is_tuning = False
