"""The key table and the focused feature map φ, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import exported_as
from lisa_models.ops.lisa import export_forms
from lisa_models.ops.lisa.operands import EPSILON, Settings, Weights
from lisa_models.ops.precision import widened


def add_key_positions(k: Tensor, key_pos: Tensor | None, key_pos_prefix: Tensor | None) -> Tensor:
    if key_pos is None:
        return k
    if key_pos.ndim == 4:  # a table for each sample
        tables = key_pos.flatten(1, 2)
        if key_pos_prefix is not None:
            tables = torch.cat([key_pos_prefix.expand(k.shape[0], -1, -1), tables], 1)
        return k + tables
    table = key_pos.flatten(0, 1)
    return k + (table if key_pos_prefix is None else torch.cat([key_pos_prefix, table]))


def focused_features(x: Tensor, scale: Tensor, power: float, elu: bool, epsilon: float = EPSILON) -> Tensor:
    """φ = ‖u‖ uᵖ / ‖uᵖ‖ over the last axis, in at least fp32."""
    return focus(widened(x), widened(scale), power, elu, epsilon)


def focus(x: Tensor, scale: Tensor, power: float, elu: bool, epsilon: float = EPSILON) -> Tensor:
    """φ in the precision of `x`, which needs fp32's range."""
    if elu and x.dtype == torch.bfloat16:  # adding 1 to elu would round its tail away
        u = (torch.where(x > 0, x + 1, x.clamp_max(0).exp()) + epsilon) / F.softplus(scale)
    else:
        u = (F.elu(x) + (1 + epsilon) if elu else F.relu(x) + epsilon) / F.softplus(scale)
    return u if power == 1.0 else _sharpened(u, power)


@exported_as(export_forms.focus)
def _sharpened(u: Tensor, power: float) -> Tensor:
    # The row maximum cancels. Without it ‖u³‖ overflows fp32 near u = 1e7.
    powered = (u / u.detach().amax(-1, keepdim=True)) ** power
    length = torch.linalg.vector_norm(u, dim=-1, keepdim=True)
    return powered * (length / torch.linalg.vector_norm(powered, dim=-1, keepdim=True))


def mapped_ahead(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    """`qkv` with φ(q) and φ(k), in at least fp32, for a call without the key table and `scale`."""
    scale = weights.scale
    assert scale is not None
    q, k, v = qkv.chunk(3, dim=-1)
    k = add_key_positions(k, weights.key_pos, weights.key_pos_prefix)
    features = [focused_features(x, scale, settings.focus_power, settings.elu) for x in (q, k)]
    return torch.cat([features[0], features[1], widened(v)], dim=-1)
