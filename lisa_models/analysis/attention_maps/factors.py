"""One attention layer, taken apart into what each token contributes to its rows."""

import copy
import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.agent import AgentAttention
from lisa_models.layers.flatten import FLattenAttention
from lisa_models.layers.focused import FocusedLayer
from lisa_models.layers.hops import HopMixer
from lisa_models.layers.position import resize_table
from lisa_models.ops.features import add_key_positions, focused_features
from lisa_models.ops.operands import EPSILON
from lisa_models.ops.portable import split_heads, stochastic_factors
from lisa_models.ops.precision import widened

MAX_HOPS = 12  # S⁰ to S¹¹ can be looked at, whatever the layer's truncation


class Factors(NamedTuple):
    """Each is `(batch, h, n, ·)`, and has no columns where the layer has no such part."""

    left: Tensor
    right: Tensor  # transposed: S = left @ right.mT
    endless: Tensor  # the infinite walk is (1 − β) I + endless @ right.mT
    hop_weights: Tensor
    local: Tensor  # a column for each place in the neighbourhood, in row-major order


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    left: Tensor
    right: Tensor


def has_factors(layer: nn.Module) -> bool:
    return isinstance(layer, FocusedLayer | AgentAttention | HopMixer)


def local_share(layer: nn.Module) -> float:
    """α."""
    if not isinstance(layer, HopMixer):
        return 0.0
    if layer.alpha_logit is not None:
        return layer.alpha_logit.detach().double().sigmoid().item()
    assert layer.fixed_alpha is not None
    return layer.fixed_alpha


def take_apart(layer: Any, x: Tensor, grid: tuple[int, int]) -> tuple[Factors, Tensor]:
    """The factors for an input `x`, and sums `(MAX_HOPS + 1, h, d)` of the patches' unit vectors.

    The sums are of Sᵗ v for each t, and last of the layer's mix. They give mean cosines without any pairs.
    """
    operands = _focused(layer, x, grid) if isinstance(layer, FocusedLayer) else _intercepted(layer, x, grid)
    q, k, v, left, right = (widened(operand) for operand in operands)
    prefix, nothing = layer.num_prefix_tokens, q[..., :0]
    if isinstance(layer, HopMixer):
        factors = Factors(
            left,
            right.mT,
            _endless(left, right, layer.beta) if layer.infinite else nothing,
            _hop_weights(layer, q, k),
            _local_weights(q, k, grid, prefix, layer.local_window) if layer.local_window else nothing,
        )
        mixed = layer.mix(q, k, v, left, right, grid, prefix)
    else:
        one_hop = q.new_tensor([0, 1]).expand(*q.shape[:3], 2)
        factors, mixed = Factors(left, right.mT, nothing, one_hop, nothing), left @ (right @ v)

    def direction_sum(values: Tensor) -> Tensor:
        return F.normalize(values[:, :, prefix:], dim=-1, eps=1e-30).sum((0, 2))

    sums = []
    for _ in range(MAX_HOPS):
        sums.append(direction_sum(v))
        v = left @ (right @ v)
    return factors, torch.stack([*sums, direction_sum(mixed)])


def columns_per_token(layer: Any) -> int:
    """The size of `Factors` for one token, over all heads, without running anything."""
    rank = layer.qkv.in_features // layer.num_heads
    if isinstance(layer, AgentAttention):
        rank = layer.agents_per_side**2
    elif not isinstance(layer, FocusedLayer):
        rank += 1  # ψ's constant
    if not isinstance(layer, HopMixer):
        return layer.num_heads * (2 * rank + 2)
    walk = rank + MAX_HOPS if layer.infinite else layer.hops
    return layer.num_heads * (2 * rank + walk + layer.local_window**2)


def _focused(layer: FocusedLayer, x: Tensor, grid: tuple[int, int]) -> _Operands:
    q, k, v = layer.qkv(x).chunk(3, dim=-1)
    if layer.key_pos is not None:
        k = add_key_positions(k, resize_table(layer.key_pos, grid), layer.key_pos_prefix)
    scale = x.new_zeros(layer.dim) if layer.scale is None else layer.scale
    q, k = (focused_features(part, scale, layer.focus_power, layer.feature_map == "elu") for part in (q, k))
    q, k, v = (split_heads(part, layer.num_heads) for part in (q, k, v))
    # FLatten adds its ε to a mean over the tokens, and LiSA to a sum.
    epsilon = EPSILON * x.shape[1] if isinstance(layer, FLattenAttention) else EPSILON
    return _Operands(q, k, v, *stochastic_factors(q, k, epsilon))


def _intercepted(layer: Any, x: Tensor, grid: tuple[int, int]) -> _Operands:
    """These layers hand their factors to a method, so a shallow copy can listen there."""
    heard: list[_Operands] = []

    def listen(q: Tensor, k: Tensor, v: Tensor, left: Tensor, right: Tensor, *_: Any) -> Tensor:
        heard.append(_Operands(q, k, v, left, right))
        return v

    listener = copy.copy(layer)
    setattr(listener, "mix" if isinstance(layer, HopMixer) else "_propagate", listen)
    listener.forward(x, grid)
    return heard[0]


def _hop_weights(layer: HopMixer, q: Tensor, k: Tensor) -> Tensor:
    if layer.gate is not None:
        return widened(layer.gate(torch.cat([q, k], -1).to(layer.gate.fc1.weight.dtype))).softmax(-1)
    powers = layer.beta ** torch.arange(MAX_HOPS if layer.infinite else layer.hops).to(q)
    weights = (1 - layer.beta) * powers if layer.infinite else powers / powers.sum()
    return weights.expand(*q.shape[:3], -1)


def _endless(left: Tensor, right: Tensor, beta: float) -> Tensor:
    """(1 − β) β L (I − β R L)⁻¹."""
    identity = torch.eye(left.shape[-1]).to(left)
    return (1 - beta) * beta * torch.linalg.solve(identity - beta * right @ left, left, left=False)


def _local_weights(q: Tensor, k: Tensor, grid: tuple[int, int], prefix: int, window: int) -> Tensor:
    """Zero for neighbours outside the grid. A prefix token has all its weight in the middle, on itself."""
    (height, width), margins = grid, (window // 2,) * 4
    queries = q[:, :, prefix:].unflatten(2, grid)
    keys = F.pad(k[:, :, prefix:].unflatten(2, grid), (0, 0, *margins))
    outside = F.pad(q.new_zeros(grid), margins, value=-math.inf)
    logits = []
    for top, left in itertools.product(range(window), repeat=2):
        rows, columns = slice(top, top + height), slice(left, left + width)
        products = (queries * keys[:, :, rows, columns]).sum(-1)
        logits.append(products / math.sqrt(q.shape[-1]) + outside[rows, columns])
    weights = F.pad(torch.stack(logits, -1).softmax(-1).flatten(2, 3), (0, 0, prefix, 0))
    weights[:, :, :prefix, window**2 // 2] = 1
    return weights
