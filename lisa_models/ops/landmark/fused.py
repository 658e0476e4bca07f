"""The native and Triton kernels as PyTorch operators, so that autograd and `torch.compile` can use them."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lisa_models.ops.landmark.options import TILE
from lisa_models.ops.lisa.sizes import check_tensor

LAUNCHERS = {"native": "native", "triton": "triton.launch"}


def _launcher(backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{LAUNCHERS[backend]}")  # late, because Triton loads slowly


@torch.library.custom_op("lisa_models::landmark_sums", mutates_args=())
def sums(backend: str, x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    if members.shape != x.shape[:-1] or members.dtype != torch.int64 or members.device != x.device:
        raise ValueError(f"members must hold an int64 for each row of x, got {tuple(members.shape)}")
    return _launcher(backend).sums(x, members, landmarks)


@torch.library.custom_op("lisa_models::landmark_nearest", mutates_args=())
def nearest(backend: str, keys: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    check_tensor("directions", directions, (*keys.shape[:2], offsets.shape[2], keys.shape[3]), keys)
    check_tensor("offsets", offsets, (*directions.shape[:3], 1), keys)
    return _launcher(backend).nearest(keys, directions, offsets)


@torch.library.custom_op("lisa_models::landmark_softmax", mutates_args=())
def softmax(
    backend: str, inputs: list[Tensor], bias: Tensor, layout: list[int], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """As `portable.softmax`, with the log of each sum. `layout` is height, width, window and landmarks."""
    _check(inputs, bias, layout)
    results = _empty_results(backend, inputs)
    _launcher(backend).forward(inputs, bias, layout, scale, *results)
    return results


@torch.library.custom_op("lisa_models::landmark_softmax_backward", mutates_args=())
def _softmax_backward(
    backend: str, inputs: list[Tensor], bias: Tensor, layout: list[int], scale: float, results: list[Tensor]
) -> list[Tensor]:
    """`results` are the forward pass's three, and the gradients of the first two."""
    _check(inputs, bias, layout)
    q = inputs[0]
    for result, axes in zip(results, (4, 3, 3, 4, 3), strict=True):
        check_tensor("a result", result, q.shape[:axes], q)
    return _launcher(backend).backward(inputs, bias, layout, scale, results)


def _check(inputs: list[Tensor], bias: Tensor, layout: list[int]) -> None:
    """The kernels trust their sizes."""
    (batch, heads, _, head_width), (height, width, window, _) = inputs[0].shape, layout
    if min(height, width) < 1 or window < TILE:
        raise ValueError(f"need a grid and a window of {TILE} or more, got {layout}")
    tiles, shared = -(-height // TILE) * -(-width // TILE), bias.shape[-1]
    check_tensor("bias", bias, (batch, heads, tiles, shared), inputs[0])
    for x, rows in zip(inputs, [height * width] * 3 + [shared] * 2, strict=True):
        check_tensor("each input", x, (batch, heads, rows, head_width), inputs[0])


@sums.register_fake
def _(backend: str, x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    return x.new_empty(*x.shape[:2], landmarks, x.shape[3], dtype=torch.float32)


@nearest.register_fake
def _(backend: str, keys: Tensor, *_: Tensor) -> Tensor:
    return keys.new_empty(keys.shape[:3], dtype=torch.int64)


def _empty_results(backend: str, inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """y has its heads side by side in memory, as the projection wants them."""
    batch, heads, tokens, width = inputs[0].shape
    strides = (tokens * heads * width, width, heads * width, 1)
    y = inputs[0].new_empty_strided(inputs[0].shape, strides)
    share = y.new_empty(batch, heads, tokens, dtype=torch.float32)
    return y, share, torch.empty_like(share)


def _remember_members(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[1].dtype
    ctx.save_for_backward(inputs[2])


def _sums_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    members = ctx.saved_tensors[0].unsqueeze(-1).expand(-1, -1, -1, grad.shape[3])
    return None, grad.to(ctx.dtype).gather(2, members), None, None


def _remember_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, tensors, bias, ctx.layout, ctx.scale = inputs
    ctx.save_for_backward(*tensors, bias, *output)
    ctx.mark_non_differentiable(output[2])


def _softmax_gradients(ctx: Any, grad_y: Tensor, grad_share: Tensor, _: Tensor) -> tuple[Any, ...]:
    *inputs, bias, y, share, log_sum = ctx.saved_tensors
    results = [y, share, log_sum, grad_y, grad_share]
    grads = _softmax_backward(ctx.backend, inputs, bias, ctx.layout, ctx.scale, results)
    return None, grads, None, None, None


softmax.register_fake(_empty_results)
_softmax_backward.register_fake(lambda backend, inputs, *_: [x.new_empty(x.shape) for x in inputs])
sums.register_autograd(_sums_gradient, setup_context=_remember_members)
softmax.register_autograd(_softmax_gradients, setup_context=_remember_softmax)


def _product_flops(inputs: list[torch.Size], layout: list[int]) -> int:
    height, width, window, _ = layout
    return 2 * inputs[0].numel() * (min(window, height) * min(window, width) + inputs[3][2])


@register_flop_formula(torch.ops.lisa_models.landmark_nearest)
def _(backend: str, keys: torch.Size, directions: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * keys.numel() * directions[2]


@register_flop_formula(torch.ops.lisa_models.landmark_softmax)
def _(backend: str, inputs: list[torch.Size], bias: Any, layout: list[int], *_: Any, **__: Any) -> int:
    return 2 * _product_flops(inputs, layout)


@register_flop_formula(torch.ops.lisa_models.landmark_softmax_backward)
def _(backend: str, inputs: list[torch.Size], bias: Any, layout: list[int], *_: Any, **__: Any) -> int:
    return 5 * _product_flops(inputs, layout)
