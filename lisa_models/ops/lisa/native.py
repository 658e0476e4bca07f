"""The fused CPU kernel as a backend. Tokens that are not dense fp32 or bf16 are copied first."""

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
    written = y if y.dtype == _element(qkv) else torch.empty_like(y, dtype=_element(qkv))
    _run("lisa_forward", sizes, qkv, weights, (norms, state), y=written)
    if written is not y:
        y.copy_(written)


def backward(
    grad_y: Tensor, qkv: Tensor, weights: Weights, sizes: Sizes, norms: Tensor, state: Tensor
) -> tuple[Tensor, Weights]:
    """The gradients of `qkv` and of the weights, but for the key tables."""
    grad_qkv = torch.empty(qkv.shape, dtype=_element(qkv), device="cpu")
    without_tables = weights._replace(key_pos=None, key_pos_prefix=None)
    grads = Weights(*(None if weight is None else norms.new_zeros(weight.shape) for weight in without_tables))
    _run("lisa_backward", sizes, qkv, weights, (norms, state), grads, grad_y=grad_y, grad_qkv=grad_qkv)
    return grad_qkv, grads


def _element(qkv: Tensor) -> torch.dtype:
    return torch.bfloat16 if qkv.dtype == torch.bfloat16 else torch.float32


def _run(
    entry: str,
    sizes: Sizes,
    qkv: Tensor,
    weights: Weights,
    kept: tuple[Tensor, Tensor],
    grads: Weights | None = None,
    **tokens: Tensor,
) -> None:
    if not qkv.is_cpu:
        raise ValueError(f"the native kernel runs on the CPU, not on {qkv.device}")
    copies = []  # alive until the kernel returns

    def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
        if tensor is None:
            return None
        if tensor.dtype != dtype or not tensor.is_contiguous():
            tensor = tensor.to(dtype).contiguous()
            copies.append(tensor)
        return tensor.data_ptr()

    element = _element(qkv)
    problem = library.Problem(
        *sizes,
        torch.get_num_threads(),
        element == torch.bfloat16,
        library.multiplies_in_bf16(element),
        qkv=address(qkv, element),
        norms=address(kept[0]),
        state=address(kept[1]),
        weights=tuple(map(address, weights[: library.WEIGHTS])),
        grads=tuple(map(address, grads[: library.WEIGHTS] if grads else ())),
        **{name: address(array, element) for name, array in tokens.items()},
    )
    library.run(entry, problem)
