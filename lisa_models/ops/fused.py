"""The native and Triton kernels as PyTorch operators, so that autograd and `torch.compile` can use them.

The forward pass keeps `qkv`, a few numbers per token (`norms`) and the d × d summaries (`state`). The
backward pass recomputes the rest.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lisa_models.ops import portable
from lisa_models.ops.features import add_key_positions, focused_features
from lisa_models.ops.operands import Settings, Weights
from lisa_models.ops.precision import full_precision, weights_like
from lisa_models.ops.sizes import Sizes, check_tensor, checked_sizes

_WEIGHTS = ", ".join(f"Tensor? {name}" for name in Weights._fields)
_library = torch.library.Library("lisa_models", "DEF")
_library.define(f"attend(str backend, SymInt[] layout, Tensor qkv, {_WEIGHTS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attend_backward(str backend, SymInt[] layout, Tensor grad_y, Tensor norms, Tensor state, Tensor qkv, "
    f"{_WEIGHTS}) -> Tensor[]"
)


def attend(qkv: Tensor, weights: Weights, settings: Settings, backend: str, by_name: bool) -> Tensor:
    dtype, power = qkv.dtype, int(settings.focus_power)
    if weights.scale is not None and (settings.elu or power != settings.focus_power):
        qkv, weights = _with_features(qkv, weights, settings)
    layout = [
        settings.num_heads,
        settings.height,
        settings.width,
        settings.num_prefix_tokens,
        settings.local_window,
        power,
    ]
    # Tracers and fake tensors have no memory to hand to a kernel.
    if torch.compiler.is_compiling() or type(qkv) is not Tensor or is_in_torch_dispatch_mode():
        y = torch.ops.lisa_models.attend(backend, layout, qkv, *weights)[0]
    else:
        y = _EagerAttend.apply(by_name, backend, layout, qkv, *weights)
    return y.to(dtype)


def _with_features(qkv: Tensor, weights: Weights, settings: Settings) -> tuple[Tensor, Weights]:
    """The kernels know ReLU and whole powers. Any other feature map is applied ahead of them."""
    assert weights.scale is not None
    q, k, v = qkv.chunk(3, dim=-1)
    k = add_key_positions(k, weights.key_pos, weights.key_pos_prefix)
    q, k = (focused_features(x, weights.scale, settings.focus_power, settings.elu) for x in (q, k))
    return torch.cat([q, k, v.float()], dim=-1), Weights(None, None, None, *weights[3:])


def _launcher(backend: str) -> ModuleType:
    return importlib.import_module(f"lisa_models.ops.{backend}.launch")  # late, because Triton loads slowly


def _kept_shapes(backend: str, sizes: Sizes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `norms` and `state`. A head's state is z, a summary per read-out, and the core."""
    padded = (sizes.head_width + 15) // 16 * 16
    if backend == "triton":
        padded = 1 << (int(padded) - 1).bit_length()
    rows = 1 + (sizes.readouts + (1 if sizes.has_core else 0)) * padded
    return (sizes.batch, sizes.tokens, 4 if backend == "native" else 0), (
        sizes.batch,
        sizes.heads,
        rows,
        padded,
    )


def _empty_outputs(backend: str, qkv: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    norms, state = (qkv.new_empty(shape, dtype=torch.float32) for shape in _kept_shapes(backend, sizes))
    return qkv.new_empty(sizes.batch, sizes.tokens, sizes.channels), norms, state


def _forward(
    backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    weights = Weights(*tensors)
    sizes = checked_sizes(qkv, weights, layout)
    y, norms, state = _empty_outputs(backend, qkv, sizes)
    if weights.scale is None:
        norms.zero_()  # unused, and an operator returns no stale memory
    if sizes.batch:
        _launcher(backend).forward(qkv, weights, sizes, y, norms, state)
    return y, norms, state


def _backward(
    backend: str,
    layout: list[int],
    grad_y: Tensor,
    norms: Tensor,
    state: Tensor,
    qkv: Tensor,
    *tensors: Tensor | None,
) -> list[Tensor]:
    """The gradients of `qkv` and of each weight that is there."""
    weights = Weights(*tensors)
    sizes = checked_sizes(qkv, weights, layout)
    norms_shape, state_shape = _kept_shapes(backend, sizes)
    check_tensor("grad_y", grad_y, (sizes.batch, sizes.tokens, sizes.channels), qkv)
    check_tensor("norms", norms, norms_shape, qkv)
    check_tensor("state", state, state_shape, qkv)
    if not sizes.batch:
        return [x.new_zeros(x.shape) for x in (qkv, *weights) if x is not None]
    grad_qkv, grads = _launcher(backend).backward(grad_y, qkv, weights, sizes, norms, state)
    if weights.key_pos is not None:
        grad_k = grad_qkv[:, :, sizes.channels : 2 * sizes.channels]
        key_pos = (
            grad_k[:, sizes.prefix :].unflatten(1, weights.key_pos.shape[:2]).sum(0, dtype=torch.float32)
        )
        key_pos_prefix = grad_k[:, : sizes.prefix].sum(0, dtype=torch.float32) if sizes.prefix else None
        grads = Weights(key_pos, key_pos_prefix, *grads[2:])
    pairs = zip((qkv, *weights), (grad_qkv, *grads), strict=True)
    return [grad if grad.dtype == x.dtype else grad.to(x.dtype) for x, grad in pairs if x is not None]


def _backward_without_views(*arguments: Any) -> list[Tensor]:
    """Some gradients are slices of one sum, and an operator's results must not share memory."""
    return [grad if grad._base is None else grad.clone() for grad in _backward(*arguments)]


def _differentiable_backward(
    layout: list[int], grad_y: Tensor, qkv: Tensor, *tensors: Tensor | None
) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients, which the kernels' backward pass cannot give."""
    heads, height, width, prefix, window, power = layout
    settings = Settings(heads, height, width, prefix, window, float(power))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), full_precision(qkv.device):
        # Fresh aliases, or the weights of a layer that is used twice would count again, behind `qkv`.
        qkv = qkv.view_as(qkv)
        weights = Weights(*(None if x is None else x.view_as(x) for x in tensors))
        wide = qkv.float()
        y = portable.attend(wide, weights_like(weights, wide), settings).to(qkv.dtype)
    present = [x for x in (qkv, *weights) if x is not None]
    wanted = [x for x in present if x.requires_grad]
    grads = iter(torch.autograd.grad(y, wanted, grad_y, create_graph=create_graph, allow_unused=True))
    return [next(grads) if x.requires_grad else None for x in present]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.backend, ctx.layout, *tensors = inputs
    ctx.save_for_backward(output[1], output[2], *tensors)


def _is_batched(x: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(x) or torch._C._functorch.is_legacy_batchedtensor(x)


def _input_gradients(ctx: Any, backward: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    norms, state, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled() or _is_batched(grad_y):
        grads = iter(_differentiable_backward(ctx.layout, grad_y, *inputs))
    else:
        grads = iter(backward(ctx.backend, ctx.layout, grad_y, norms, state, *inputs))
    return None, None, *(None if x is None else next(grads) for x in inputs)


class _EagerAttend(torch.autograd.Function):
    """The operator without the dispatcher, whose Python layers cost as much as a small image's kernels."""

    @staticmethod
    def forward(ctx: Any, by_name: bool, *inputs: Any) -> Tensor:
        ctx.by_name = by_name
        output = _forward(*inputs)
        _remember(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.by_name and torch.is_grad_enabled():
            raise RuntimeError(
                f"the {ctx.backend} backend has no second derivative; use 'auto' or 'portable'"
            )
        return None, *_input_gradients(ctx, _backward, grads[0])


@torch.library.register_fake("lisa_models::attend", lib=_library)
def _(backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_outputs(backend, qkv, checked_sizes(qkv, Weights(*tensors), layout))


@torch.library.register_fake("lisa_models::attend_backward", lib=_library)
def _(
    backend: str, layout: list[int], grad_y: Tensor, norms: Tensor, state: Tensor, *inputs: Tensor | None
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _remember(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])


_library.impl("attend", _forward, "CompositeExplicitAutograd")
_library.impl("attend_backward", _backward_without_views, "CompositeExplicitAutograd")
torch.library.register_autograd(
    "lisa_models::attend",
    lambda ctx, grad_y, *_: _input_gradients(ctx, torch.ops.lisa_models.attend_backward, grad_y),
    setup_context=_setup_context,
    lib=_library,
)
