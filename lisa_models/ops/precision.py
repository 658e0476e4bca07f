"""Keeping the plain backends in at least fp32: sums over tokens overflow fp16."""

import contextlib

import torch
from torch import Tensor

from lisa_models.ops.operands import Weights


def full_precision(device: torch.device) -> contextlib.AbstractContextManager:
    """A block without autocast."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def weights_like(weights: Weights, x: Tensor) -> Weights:
    """`weights` in the dtype of `x`, with α in place of its logit. TorchScript builds no tuple in a loop."""
    logit = weights.alpha_logit
    return Weights(
        _like(weights.key_pos, x),
        _like(weights.key_pos_prefix, x),
        _like(weights.scale, x),
        _like(weights.fc1_weight, x),
        _like(weights.fc1_bias, x),
        _like(weights.fc2_weight, x),
        _like(weights.fc2_bias, x),
        _like(weights.hop_weights, x),
        _like(weights.alpha if logit is None else widened(logit).sigmoid(), x),
        _like(weights.conv_weight, x),
        _like(weights.conv_bias, x),
        None,
    )


def _like(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)
