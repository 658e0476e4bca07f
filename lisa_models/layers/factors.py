"""What a layer's `factors` method hands to `lisa show`. Tensors are `(batch, h, n, ·)`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.layers.hops import HopMixer
from lisa_models.ops.landmark.planning import Plan
from lisa_models.ops.lisa.operands import Settings
from lisa_models.ops.lisa.portable import local_shares
from lisa_models.ops.precision import widened

MAX_HOPS = 12  # S⁰ to S¹¹ can be looked at, whatever the layer's truncation


class Walk(NamedTuple):
    """What LiSA adds to a transition matrix. A tensor has no columns where the layer has no such part."""

    hop_weights: Tensor
    endless: Tensor  # the infinite walk is (1 − β) I + endless @ right
    local: Tensor  # a column for each place in the neighbourhood, in row-major order
    alpha: float
    mixed: Tensor  # (1 − α) Yg + α Yl


class Factors(NamedTuple):
    """The layer mixes `values` by the `n × n` matrix `left @ right`: once, or as `walk` says."""

    left: Tensor  # (batch, h, n, rank)
    right: Tensor  # (batch, h, rank, n)
    values: Tensor
    walk: Walk | None = None


class LandmarkFactors(NamedTuple):
    """All that decides a row of landmark attention, which has no short factors."""

    queries: Tensor  # scaled
    keys: Tensor
    values: Tensor
    mixed: Tensor
    plans: list[Plan | None]  # the first picture's, by head; none where the softmax is exact
    members: Tensor  # (batch, h, H·W): each patch's cluster in the walk; no columns without a walk
    hop_weights: Tensor  # likewise
    gain: Tensor  # (h): the walk's


def walk_factors(
    layer: HopMixer, q: Tensor, k: Tensor, v: Tensor, left: Tensor, right: Tensor, grid: tuple[int, int]
) -> Factors:
    """The parts of `layer.mix` for the same arguments."""
    q, k, v, left, right = (widened(operand) for operand in (q, k, v, left, right))
    prefix, nothing = q.shape[2] - math.prod(grid), q[..., :0]
    logit = layer.alpha_logit
    alpha = layer.fixed_alpha if logit is None else logit.cpu().double().sigmoid().item()
    assert alpha is not None
    walk = Walk(
        _hop_weights(layer, q, k),
        nothing if layer.infinite_beta is None else _endless(left, right, layer.infinite_beta),
        _local_weights(q, k, grid, prefix, layer.local_window) if layer.local_window else nothing,
        alpha,
        layer.mix(q, k, v, left, right, grid, prefix),
    )
    return Factors(left, right, v, walk)


def _hop_weights(layer: HopMixer, q: Tensor, k: Tensor) -> Tensor:
    if layer.gate is not None:
        return widened(layer.gate(torch.cat([q, k], -1).to(layer.gate.fc1.weight.dtype))).softmax(-1)
    infinite = layer.infinite_beta is not None
    powers = layer.beta ** torch.arange(MAX_HOPS if infinite else layer.hops).to(q)
    weights = (1 - layer.beta) * powers if infinite else powers / powers.sum()
    return weights.expand(*q.shape[:3], -1)


def _endless(left: Tensor, right: Tensor, beta: float) -> Tensor:
    """(1 − β) β L (I − β R L)⁻¹."""
    identity = torch.eye(left.shape[-1]).to(left)
    return (1 - beta) * beta * torch.linalg.solve(identity - beta * right @ left, left, left=False)


def _local_weights(q: Tensor, k: Tensor, grid: tuple[int, int], prefix: int, window: int) -> Tensor:
    """Zero for neighbours outside the grid. A prefix token has all its weight in the middle, on itself."""
    shares = local_shares(q, k, Settings(q.shape[1], grid[0], grid[1], prefix, window))
    weights = F.pad(shares.flatten(3).movedim(0, -1), (0, 0, prefix, 0)).contiguous()
    weights[:, :, :prefix, window**2 // 2] = 1
    return weights
