"""The dense n × n formulas, written to be read. Quadratic in time and memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.lisa.operands import EPSILON, Settings, Weights, alpha_of
from lisa_models.ops.precision import cast_like, in_full_precision, widened


@in_full_precision
def attend(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    q, k, v = widened(qkv).chunk(3, dim=-1)
    weights = Weights(*[cast_like(weight, v) for weight in weights])
    if weights.key_pos is not None:
        k = k + F.pad(weights.key_pos.flatten(-3, -2), (0, 0, settings.num_prefix_tokens, 0))
    if weights.key_pos_prefix is not None:
        k = k + F.pad(weights.key_pos_prefix, (0, 0, 0, settings.height * settings.width))
    if weights.scale is not None:
        q, k = _features(q, weights.scale, settings), _features(k, weights.scale, settings)
    if settings.mask is not None:
        k = k * settings.mask[..., None]
    q, k, v = (x.unflatten(-1, (settings.num_heads, -1)).transpose(1, 2) for x in (q, k, v))

    attention = _walk_matrix(q, k, weights, settings)
    if settings.local_window:
        local, alpha = _local_matrix(q, k, settings), alpha_of(weights)
        attention = local if attention is None or alpha is None else (1 - alpha) * attention + alpha * local
    assert attention is not None
    y, v = (x.transpose(1, 2).flatten(2) for x in (attention @ v, v))
    if weights.conv_weight is not None and weights.conv_bias is not None:
        y = y + _convolve(v, weights.conv_weight, weights.conv_bias, settings)
    return y.to(qkv.dtype)


def _features(x: Tensor, scale: Tensor, settings: Settings) -> Tensor:
    u = ((F.elu(x) + 1 if settings.elu else F.relu(x)) + EPSILON) / F.softplus(scale)
    # The row maximum cancels; it only keeps the power in range.
    powered = (u / u.amax(-1, keepdim=True).detach()) ** settings.focus_power
    return u.norm(dim=-1, keepdim=True) * powered / powered.norm(dim=-1, keepdim=True)


def _walk_matrix(q: Tensor, k: Tensor, weights: Weights, settings: Settings) -> Tensor | None:
    """Σₜ βₜ Sᵗ, or `None` without a global branch."""
    similarity = q @ k.mT
    transition = similarity / (similarity.sum(-1, keepdim=True) + EPSILON)
    identity = torch.eye(q.shape[2], dtype=q.dtype, device=q.device)
    if settings.infinite_beta is not None:
        return (1 - settings.infinite_beta) * torch.linalg.inv(identity - settings.infinite_beta * transition)
    beta = weights.hop_weights
    if weights.fc1_weight is not None and weights.fc2_weight is not None:
        hidden = F.relu(F.linear(torch.cat([q, k], -1), weights.fc1_weight, weights.fc1_bias))
        beta = F.linear(hidden, weights.fc2_weight, weights.fc2_bias).softmax(-1)
    if beta is None:
        return None
    hops = [beta[..., t, None] * torch.linalg.matrix_power(transition, t) for t in range(beta.shape[-1])]
    return torch.stack(hops).sum(0)


def _local_matrix(q: Tensor, k: Tensor, settings: Settings) -> Tensor:
    sides = (settings.depth, settings.height // settings.depth, settings.width)
    cells = torch.cartesian_prod(*(torch.arange(side, device=q.device) for side in sides))
    near = ((cells[:, None] - cells).abs() <= settings.local_window // 2).all(-1)
    itself = torch.eye(q.shape[2], dtype=torch.bool, device=q.device)
    seen = F.pad(near, (settings.num_prefix_tokens, 0) * 2)
    if settings.mask is not None:
        seen = seen & settings.mask[:, None, None]
    logits = q @ k.mT / math.sqrt(q.shape[-1])
    return logits.masked_fill(~(seen | itself), -math.inf).softmax(-1)


def _convolve(v: Tensor, weight: Tensor, bias: Tensor, settings: Settings) -> Tensor:
    image = v[:, settings.num_prefix_tokens :].mT.reshape(-1, len(weight), settings.height, settings.width)
    result = F.conv2d(image, weight, bias, padding="same", groups=len(weight))
    result = result.reshape(len(v), v.shape[-1], settings.height * settings.width).mT
    return F.pad(result, (0, 0, settings.num_prefix_tokens, 0))
