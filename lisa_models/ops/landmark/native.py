"""Calling the CPU kernel. It reads fp32 rows in place, so anything else is copied first."""

import ctypes

import torch
from torch import Tensor

from lisa_models.ops.native import library

_SIZES = "batch heads tokens head_width shared height width window landmarks threads"
_INPUTS = ("q", "k", "v", "shared_k", "shared_v")
_RESULTS = ("y", "share", "log_sum", "grad_y", "grad_share")
_GRADS = tuple(f"grad_{name}" for name in _INPUTS)


class _Array(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Call(ctypes.Structure):
    """Mirrors csrc/landmark_call.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        *((name, _Array) for name in (*_INPUTS, "bias", *_RESULTS, *_GRADS, "members")),
        ("scale", ctypes.c_float),
    )


def sums(x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    total = x.new_zeros(*x.shape[:2], landmarks, x.shape[3], dtype=torch.float32)
    _run("landmark_sums", {"k": x, "shared_k": total, "members": members})
    return total


def nearest(keys: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    members = keys.new_empty(keys.shape[:3], dtype=torch.int64)
    _run("landmark_nearest", {"k": keys, "shared_k": directions, "bias": offsets, "members": members})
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
    wide_y = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
    arrays = dict(zip(_INPUTS, inputs, strict=True), bias=bias, y=wide_y, share=share, log_sum=log_sum)
    _run("landmark_forward", arrays, layout, scale)
    if wide_y is not y:
        y.copy_(wide_y)


def backward(
    inputs: list[Tensor], bias: Tensor, layout: list[int], scale: float, results: list[Tensor]
) -> list[Tensor]:
    grads = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs]
    arrays = dict(zip(_INPUTS + _GRADS + _RESULTS, inputs + grads + results, strict=True), bias=bias)
    _run("landmark_backward", arrays, layout, scale)
    return [grad.to(x.dtype) for x, grad in zip(inputs, grads, strict=True)]


def _run(entry: str, arrays: dict[str, Tensor], layout: list[int] | None = None, scale: float = 0) -> None:
    readable = {name: _readable(x) for name, x in arrays.items()}  # alive until the kernel returns
    call = _Call(
        *arrays["k"].shape,
        arrays["shared_k"].shape[2],
        *(layout or (0, 0, 0, 0)),
        torch.get_num_threads(),
        scale=scale,
        **{name: _Array(x.data_ptr(), x.stride()[:3]) for name, x in readable.items()},
    )
    library.run(entry, call)


def _readable(x: Tensor) -> Tensor:
    x = x.float() if x.is_floating_point() else x
    return x if x.ndim == 3 or x.stride(3) == 1 else x.contiguous()
