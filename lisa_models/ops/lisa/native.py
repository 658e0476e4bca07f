"""The fused CPU kernel as a backend. It reads dense fp32, so anything else is copied first."""

import torch
from torch import Tensor

from lisa_models.ops.lisa.fused import FusedBackend
from lisa_models.ops.lisa.operands import Sizes, Weights
from lisa_models.ops.native import library


class NativeBackend(FusedBackend):
    name = "native"
    why_chosen = "the fastest on cpu"
    launcher = "lisa_models.ops.lisa.native"

    def why_not_on(self, device: torch.device) -> str | None:
        return library.why_not_on(device)

    def describe(self) -> str:
        reason = library.UNAVAILABLE
        return f"unavailable: {reason}" if reason else f"available ({library.describe()})"

    def empty_kept(self, qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """A head's state is z, a summary for each read-out, and the core."""
        padded = (sizes.head_width + 15) // 16 * 16
        rows = 1 + (sizes.readouts + (1 if sizes.has_core else 0)) * padded
        state = qkv.new_empty((sizes.batch, sizes.heads, rows, padded), dtype=torch.float32)
        return qkv.new_empty((sizes.batch, sizes.tokens, 4), dtype=torch.float32), state


def forward(qkv: Tensor, weights: Weights, sizes: Sizes, y: Tensor, norms: Tensor, state: Tensor) -> None:
    """Fill `y`, `norms` and `state`."""
    if weights.scale is None:
        norms.zero_()  # unused, and an operator returns no stale memory
    wide_y = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
    _run("lisa_forward", sizes, qkv, weights, y=wide_y, norms=norms, state=state)
    if wide_y is not y:
        y.copy_(wide_y)


def backward(
    grad_y: Tensor, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor
) -> tuple[Tensor, Weights]:
    """The gradients of `qkv` and of the weights, but for the key tables."""
    grad_qkv = torch.empty(qkv.shape, dtype=torch.float32, device="cpu")
    without_tables = weights._replace(key_pos=None, key_pos_prefix=None)
    grads = Weights(
        *(None if weight is None else grad_qkv.new_zeros(weight.shape) for weight in without_tables)
    )
    _run(
        "lisa_backward",
        sizes,
        qkv,
        weights,
        grads,
        grad_y=grad_y,
        grad_qkv=grad_qkv,
        norms=norms,
        state=state,
    )
    return grad_qkv, grads


def _run(
    entry: str, sizes: Sizes, qkv: Tensor, weights: Weights, grads: Weights | None = None, **arrays: Tensor
) -> None:
    if not qkv.is_cpu:
        raise ValueError(f"the native kernel runs on the CPU, not on {qkv.device}")
    copies = []  # alive until the kernel returns

    def address(tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            tensor = tensor.float().contiguous()
            copies.append(tensor)
        return tensor.data_ptr()

    problem = library.Problem(
        *sizes,
        torch.get_num_threads(),
        qkv=address(qkv),
        weights=tuple(map(address, weights[: library.WEIGHTS])),
        grads=tuple(map(address, grads[: library.WEIGHTS] if grads else ())),
        **{name: address(array) for name, array in arrays.items()},
    )
    library.run(entry, problem)
