"""The order of the GPU kernels, and the buffers between them."""

import torch
from torch import Tensor

from lisa_models.ops.operands import Weights
from lisa_models.ops.sizes import Sizes
from lisa_models.ops.triton import features as feature_kernels
from lisa_models.ops.triton import neighbourhood, readout, summaries
from lisa_models.ops.triton.plan import Plan


def forward(qkv: Tensor, weights: Weights, sizes: Sizes, y: Tensor, norms: Tensor, state: Tensor) -> None:
    """Fill `y` and `state`."""
    qkv, weights, plan = qkv.contiguous(), _contiguous(weights), Plan(sizes, qkv)
    image_heads = sizes.batch * sizes.heads
    with torch.cuda.device_of(qkv):
        features, partial_z = _map_features(plan, qkv, weights, sum_keys=sizes.readouts > 0)
        if partial_z is None:
            state.zero_()
        else:
            splits = plan.splits(summaries.summarise, image_heads)
            sums = plan.floats(image_heads * splits, 2, plan.padded, plan.padded)
            counts = {"splits": splits, "key_splits": partial_z.shape[1]}
            plan.launch(
                summaries.summarise, image_heads * splits, qkv, features, partial_z, state, sums, **counts
            )
            plan.launch(summaries.walk, image_heads, sums, state, splits=splits)
        if sizes.hops:
            programs = image_heads * plan.tiles(readout.read_out)
            plan.launch(readout.read_out, programs, qkv, features, state, *_hop_operands(weights), y)
        else:
            y.zero_()
        if sizes.window or sizes.conv_size:
            operands = (qkv, features, weights.alpha, _filters(weights), weights.conv_bias, y)
            _launch_on_rectangles(plan, neighbourhood.attend_locally, *operands)


def backward(
    grad_y: Tensor, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor
) -> tuple[Tensor, Weights]:
    """The gradients of `qkv` and of the weights, but for the key tables."""
    grad_y, qkv, state = grad_y.contiguous(), qkv.contiguous(), state.contiguous()
    weights, plan, image_heads = _contiguous(weights), Plan(sizes, qkv), sizes.batch * sizes.heads
    grads: dict[str, Tensor] = {}
    with torch.cuda.device_of(qkv):
        features, _ = _map_features(plan, qkv, weights, sum_keys=False)
        grad_features = torch.empty_like(features) if sizes.hops else torch.zeros_like(features)
        grad_qkv = torch.empty_like(qkv) if sizes.readouts else torch.zeros_like(qkv)
        grad_alpha = None if weights.alpha is None else plan.floats(image_heads, sizes.tokens)
        hop_planes = local_planes = grad_z = None
        if sizes.hops:
            hop_planes = plan.floats(image_heads, sizes.hops + 1, sizes.tokens)
            grad_sums = _readouts_backward(
                plan, qkv, features, state, weights, grad_y, grad_features, hop_planes, grad_alpha, grads
            )
            if grad_sums is not None:
                tiles = plan.tiles(summaries.summarise_backward)
                grad_z = plan.floats(sizes.batch, tiles, sizes.channels)
                operands = (qkv, features, state, grad_sums, hop_planes, grad_features, grad_qkv, grad_z)
                plan.launch(summaries.summarise_backward, image_heads * tiles, *operands)
                grad_z = grad_z.sum(1)
        if sizes.window:
            local_planes = plan.floats(image_heads, 2 * sizes.window**2, sizes.tokens)
            local = (qkv, features, weights.alpha, grad_y, grad_features, local_planes, grad_alpha)
            _launch_on_rectangles(plan, neighbourhood.attend_locally_backward, *local)
        gathered = (features, _filters(weights), grad_y, hop_planes, local_planes, grad_features, grad_qkv)
        _launch_on_rectangles(plan, neighbourhood.gather_gradients, *gathered)
        if sizes.conv_size:
            grads["conv_weight"], grads["conv_bias"] = _filter_gradients(plan, qkv, grad_y)
        if grad_alpha is not None:
            grads["alpha"] = grad_alpha.view(-1).sum(0, keepdim=True)

        kernel = feature_kernels.map_features_backward
        splits = plan.splits(kernel, sizes.batch)
        grad_scale = None if weights.scale is None else plan.floats(sizes.batch * splits, sizes.channels)
        mapped = (qkv, *weights[:3], grad_features, grad_z, grad_qkv, grad_scale)
        plan.launch(kernel, sizes.batch * splits, *mapped, splits=splits)
        if grad_scale is not None:
            grads["scale"] = grad_scale.sum(0)
    return grad_qkv, Weights(**grads)


def _map_features(plan: Plan, qkv: Tensor, weights: Weights, sum_keys: bool) -> tuple[Tensor, Tensor | None]:
    sizes, kernel = plan.sizes, feature_kernels.map_features
    splits = plan.splits(kernel, sizes.batch)
    features = plan.per_token(2 * sizes.channels)
    partial_z = plan.floats(sizes.batch, splits, sizes.channels) if sum_keys else None
    plan.launch(kernel, sizes.batch * splits, qkv, *weights[:3], features, partial_z, splits=splits)
    return features, partial_z


def _readouts_backward(
    plan: Plan,
    qkv: Tensor,
    features: Tensor,
    state: Tensor,
    weights: Weights,
    grad_y: Tensor,
    grad_features: Tensor,
    hop_planes: Tensor,
    grad_alpha: Tensor | None,
    grads: dict[str, Tensor],
) -> Tensor | None:
    """Put the gate's gradients in `grads`, and return those of KᵀV and KᵀQ̃ if there is a walk."""
    sizes, gated = plan.sizes, weights.hop_weights is None
    d, hops, image_heads = sizes.head_width, sizes.hops, sizes.batch * sizes.heads
    programs = image_heads * plan.tiles(readout.read_out_backward)
    grad_hidden = plan.per_token(sizes.channels) if gated else None
    grad_gate = plan.floats(programs, d + hops * d + hops) if gated else None
    if not gated:
        grads["hop_weights"] = plan.floats(sizes.batch, sizes.heads, sizes.tokens, hops)
    outputs = (grad_features, grad_hidden, grad_gate, grads.get("hop_weights"), hop_planes, grad_alpha)
    plan.launch(
        readout.read_out_backward, programs, qkv, features, state, *_hop_operands(weights), grad_y, *outputs
    )
    if not (gated or sizes.readouts):
        return None

    splits = plan.splits(summaries.sum_gradients, image_heads)
    grad_summaries = plan.floats(image_heads * splits, sizes.readouts, plan.padded, plan.padded)
    grad_fc1 = plan.floats(image_heads * splits, d, 2 * d) if gated else None
    programs = image_heads * splits * (sizes.readouts + 2 * gated)
    operands = (features, grad_y, grad_hidden, hop_planes, grad_summaries, grad_fc1)
    plan.launch(summaries.sum_gradients, programs, *operands, splits=splits)
    if grad_gate is not None and grad_fc1 is not None:
        grads["fc1_bias"], fc2_weight, grads["fc2_bias"] = grad_gate.sum(0).split_with_sizes(
            (d, hops * d, hops)
        )
        grads["fc1_weight"], grads["fc2_weight"] = grad_fc1.sum(0), fc2_weight.view(hops, d)
    if not sizes.readouts:
        return None
    grad_sums = plan.floats(image_heads, 2, plan.padded, plan.padded)
    plan.launch(summaries.walk_backward, image_heads, grad_summaries, state, grad_sums, splits=splits)
    return grad_sums


def _filter_gradients(plan: Plan, qkv: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
    sizes, kernel = plan.sizes, neighbourhood.sum_filter_gradients
    filters, size, image_heads = sizes.conv_filters, sizes.conv_size, sizes.batch * sizes.heads
    splits = plan.splits(kernel, image_heads)
    partial = plan.floats(sizes.batch * splits * sizes.channels // filters, filters * (size * size + 1))
    plan.launch(kernel, image_heads * splits * size, qkv, grad_y, partial, splits=splits)
    weight, bias = partial.sum(0).split_with_sizes((filters * size * size, filters))
    return weight.view(filters, 1, size, size), bias


def _launch_on_rectangles(plan: Plan, kernel: object, *tensors: Tensor | None) -> None:
    rectangles = plan.rectangles(kernel, neighbourhood.TILE_COLUMNS.value)
    plan.launch(kernel, plan.sizes.batch * plan.sizes.heads * rectangles, *tensors)


def _contiguous(weights: Weights) -> Weights:
    return Weights(*(None if weight is None else weight.contiguous() for weight in weights))


def _hop_operands(weights: Weights) -> tuple[Tensor | None, ...]:
    return (
        weights.fc1_weight,
        weights.fc1_bias,
        weights.fc2_weight,
        weights.fc2_bias,
        weights.hop_weights,
        weights.alpha,
    )


def _filters(weights: Weights) -> Tensor | None:
    """`(taps, filters)`, so that one tap's weights are one coalesced load."""
    return None if weights.conv_weight is None else weights.conv_weight.permute(2, 3, 1, 0).contiguous()
