"""Keeping the plain backends' sums in at least fp32, since they overflow fp16."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from lisa_models.ops.capture import Formula, replaced_by

HALVES = (torch.float16, torch.bfloat16)


def full_precision(device: torch.device) -> contextlib.AbstractContextManager:
    """A block without autocast."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def in_full_precision(formula: Formula) -> Formula:
    """Runs without autocast, on the device of its first argument."""

    def without_autocast(first: Tensor, *others: Any) -> Any:
        with full_precision(first.device):
            return formula(first, *others)

    return replaced_by(without_autocast, when=lambda *_: True)(formula)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """After a product has emptied the cache, even a `to` that does nothing is slow."""
    return x if x.dtype == dtype else x.to(dtype)


def cast_like(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


class WideDots(torch.autograd.Function):
    """The stacked dot products of half-precision `queries` with each of `keys`, in fp32.

    Autograd's own gradient of the scaled queries would overflow fp16.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, *keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, *keys)
        top = queries.abs().amax(-1, keepdim=True).clamp_min(1)
        scaled = queries / top
        return torch.stack([(scaled * key).sum(-1, dtype=torch.float32) for key in keys]) * top.squeeze(-1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        queries, *keys = ctx.saved_tensors
        slopes = grads[0].to(queries.dtype).unsqueeze(-1).unbind(0)
        grad_queries = slopes[0] * keys[0]
        for slope, key in zip(slopes[1:], keys[1:], strict=True):
            grad_queries = torch.addcmul(grad_queries, slope, key)
        return grad_queries, *[slope * queries for slope in slopes]
