"""The key table and the focused feature map φ, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops import half_safe
from lisa_models.ops.capture import is_exported
from lisa_models.ops.operands import EPSILON
from lisa_models.ops.precision import widened


def add_key_positions(k: Tensor, key_pos: Tensor | None, key_pos_prefix: Tensor | None) -> Tensor:
    if key_pos is None:
        return k
    table = key_pos.flatten(0, 1)
    return k + (table if key_pos_prefix is None else torch.cat([key_pos_prefix, table]))


def focused_features(x: Tensor, scale: Tensor, power: float, elu: bool, epsilon: float = EPSILON) -> Tensor:
    """φ = ‖u‖ uᵖ / ‖uᵖ‖ over the last axis, in at least fp32."""
    x = widened(x)
    u = (F.elu(x) + (1 + epsilon) if elu else F.relu(x) + epsilon) / F.softplus(widened(scale))
    if power == 1.0:
        return u
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test
        if is_exported():
            return half_safe.focus(u, power)
    # The row maximum cancels. Without it ‖u³‖ overflows fp32 near u = 1e7.
    powered = (u / u.detach().amax(-1, keepdim=True)) ** power
    length = torch.linalg.vector_norm(u, dim=-1, keepdim=True)
    return powered * (length / torch.linalg.vector_norm(powered, dim=-1, keepdim=True))
