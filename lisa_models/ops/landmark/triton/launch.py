"""Cutting each step into programs. The cuts depend on one picture's size alone, and not on its batch."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lisa_models.ops.landmark.triton import clustering, softmax

TOKENS_PER_SUM, TILES_PER_SUM = 1024, 32  # a longer sum is split, so that one picture fills the card


def sums(x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    batch, heads, tokens, head_width = x.shape
    parts = cdiv(tokens, TOKENS_PER_SUM)
    partial = x.new_empty(batch, heads, parts, landmarks, head_width, dtype=torch.float32)
    arguments = (_array(x), members.contiguous(), partial, tokens, landmarks, parts)
    _launch(clustering.sums, x, (parts, cdiv(landmarks, 64)), *arguments, SPAN=TOKENS_PER_SUM)
    return partial.sum(2)


def nearest(keys: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    tokens, members = keys.shape[2], keys.new_empty(keys.shape[:3], dtype=torch.int64)
    arguments = (_array(keys), _array(directions), offsets.contiguous(), members, tokens, offsets.shape[2])
    _launch(clustering.nearest, keys, (cdiv(tokens, 64), 1), *arguments)
    return members


def forward(
    inputs: list[Tensor],
    bias: Tensor,
    layout: list[int],
    scale: float,
    y: Tensor,
    share: Tensor,
    log_sum: Tensor,
) -> None:
    """Fill `y`, `share` and `log_sum`."""
    q, k, v, shared_k, shared_v = map(_array, inputs)
    (height, width, window, landmarks), (tiles, shared) = layout, bias.shape[2:]
    arrays = (q, (k, shared_k), (v, shared_v), bias.contiguous(), _array(y), share, log_sum)
    _launch(softmax.forward, y, (tiles, 1), *arrays, scale, height, width, shared, landmarks, WINDOW=window)


def backward(
    inputs: list[Tensor], bias: Tensor, layout: list[int], scale: float, results: list[Tensor]
) -> list[Tensor]:
    q, k, v, shared_k, shared_v = map(_array, inputs)
    (height, width, window, landmarks), (batch, heads, tiles, shared) = layout, bias.shape
    y, upstream = results[0], _array(results[3])
    bias, share, log_sum, grad_share = (x.contiguous() for x in (bias, results[1], results[2], results[4]))
    grads, overlaps = [y.new_empty(y.shape) for _ in range(3)], torch.empty_like(log_sum)
    grad_q, grad_k, grad_v = map(_array, grads)
    parts = cdiv(tiles, TILES_PER_SUM)
    partial = log_sum.new_empty(batch, heads, parts, shared, 2, y.shape[3])
    sizes = (scale, height, width, shared, landmarks)

    read: tuple[Any, ...] = (
        q,
        (k, shared_k),
        (v, shared_v),
        bias,
        _array(y),
        share,
        log_sum,
        upstream,
        grad_share,
    )
    _launch(softmax.query_gradients, y, (tiles, 1), *read, grad_q, overlaps, *sizes, WINDOW=window)
    read = (q, k, v, log_sum, upstream, overlaps)
    _launch(softmax.key_gradients, y, (tiles, 1), *read, grad_k, grad_v, *sizes[:3], WINDOW=window)
    read = (q, shared_k, shared_v, bias, log_sum, upstream, grad_share, overlaps)
    programs = (parts, cdiv(shared, _block(y)))
    _launch(softmax.shared_gradients, y, programs, *read, partial, *sizes, parts, SPAN=TILES_PER_SUM)
    return grads + [part.sum(2).to(y.dtype) for part in partial.unbind(4)]


def _array(x: Tensor) -> tuple[Any, ...]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3]


def _block(x: Tensor) -> int:
    """Keys in one step."""
    return 32 if x.dtype == torch.float32 else 64


def _launch(kernel: Any, x: Tensor, programs: tuple[int, int], *arguments: Any, **constants: int) -> None:
    """`programs` is for one head of `x`, whose shape and dtype settle the kernel's other constants."""
    batch, heads, _, head_width = x.shape
    is_wide, padded = x.dtype == torch.float32, max(16, next_power_of_2(head_width))
    exact = is_wide and torch.backends.cuda.matmul.fp32_precision != "tf32"
    known = {"HEADS": heads, "D": head_width, "PAD": padded, "BLOCK": _block(x)}
    chosen = known | {"PRECISION": "tf32x3" if exact else "tf32"} | constants
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        kernel[batch * heads * programs[0], programs[1]](
            *arguments,
            **{name: value for name, value in chosen.items() if name in kernel.arg_names},
            num_warps=8 if padded > 64 else 4,
            num_stages=1 if is_wide else 2,
        )
