"""The one binding of fused kernels to autograd, `torch.compile` and `FlopCounterMode`.

The forward pass keeps `qkv`, a few numbers per token (`norms`) and the d × d summaries (`state`). The
backward pass recomputes the rest.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.lisa import portable
from lisa_models.ops.lisa.operands import (
    Settings,
    Sizes,
    Weights,
    alpha_of,
    check_tensor,
    checked_sizes,
    read_sizes,
)
from lisa_models.ops.precision import cast
from lisa_models.ops.torch_internals import is_batched, is_intercepted, is_transformed

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_WEIGHTS = ", ".join(f"Tensor? {name}" for name in Weights._fields)
_library = torch.library.Library("lisa_models", "FRAGMENT")
_library.define(f"attend(str backend, SymInt[] layout, Tensor qkv, {_WEIGHTS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attend_backward(str backend, SymInt[] layout, Tensor grad_y, Tensor norms, Tensor state, Tensor qkv, "
    f"{_WEIGHTS}) -> Tensor[]"
)
_BY_NAME: dict[str, "FusedBackend"] = {}  # an operator's arguments can hold a name, but no object


def layout_of(settings: Settings) -> list[int]:
    return [*settings[:5], int(settings.focus_power)]


def maps_features_ahead(weights: Weights, settings: Settings) -> bool:
    """The kernels know ReLU and whole powers. Any other feature map is applied ahead of them."""
    return weights.scale is not None and (settings.elu or int(settings.focus_power) != settings.focus_power)


class FusedBackend:
    """A pair of kernels. Each `why_not` gives a reason why they cannot run, or `None` if they can."""

    name: str
    why_chosen: str
    launcher: str  # the module that has `forward` and `backward`, as `native.py` does
    reads_alpha_logit = False  # whether the kernels apply α's sigmoid, which spares a GPU two launches

    def __init__(self) -> None:
        _BY_NAME[self.name] = self

    def empty_kept(self, qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """`norms` and `state`, for the forward pass to fill."""
        raise NotImplementedError

    def describe(self) -> str:
        """Whether they can run on this machine, and why not."""
        raise NotImplementedError

    def why_not_on(self, device: torch.device) -> str | None:
        raise NotImplementedError

    def why_not(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        if settings.infinite_beta is not None:
            return "it has no infinite walk"
        if settings.mask is not None or settings.depth != 1:
            return "it takes neither a mask nor a grid of three dimensions"
        if reason := self.why_not_on(qkv.device):
            return reason
        if qkv.dtype not in _DTYPES:
            return f"it takes fp32, fp16 and bf16, not {qkv.dtype}"
        if is_traced_or_exported():
            return "a traced or exported model holds standard operators only"
        if not torch.compiler.is_compiling() and is_transformed():
            return "it supports neither torch.func transforms nor forward-mode gradients"
        return None

    def why_untrusted(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        """Why `auto` passes over a call that they could run."""
        return None

    def attend(self, qkv: Tensor, weights: Weights, settings: Settings, by_name: bool) -> Tensor:
        """`(batch, n, 3C)` to `(batch, n, C)`. Asked for `by_name`, it hands nothing to another backend."""
        dtype, layout = qkv.dtype, layout_of(settings)
        if maps_features_ahead(weights, settings):
            qkv = portable.mapped_ahead(qkv, weights, settings)
            weights = Weights(None, None, None, *weights[3:])
        if weights.alpha_logit is not None and not self.reads_alpha_logit:
            weights = Weights(*weights[:8], alpha_of(weights), weights.conv_weight, weights.conv_bias)
        # Tracers and fake tensors have no memory to hand to a kernel.
        if torch.compiler.is_compiling() or type(qkv) is not Tensor or is_intercepted():
            y = torch.ops.lisa_models.attend(self.name, layout, qkv, *weights)[0]
        elif torch.is_grad_enabled():
            y = _EagerAttend.apply(by_name, self.name, layout, qkv, *weights)
        else:
            y = _forward(self.name, checked_sizes(qkv, weights, layout), qkv, weights)[0]
        return cast(y, dtype)


@functools.cache
def _launcher(backend: str) -> ModuleType:
    return importlib.import_module(_BY_NAME[backend].launcher)  # late, because Triton loads slowly


def _empty_outputs(
    backend: str, sizes: Sizes, qkv: Tensor, weights: Weights
) -> tuple[Tensor, Tensor, Tensor]:
    norms, state = _BY_NAME[backend].empty_kept(qkv, weights, sizes)
    return qkv.new_empty((sizes.batch, sizes.tokens, sizes.channels)), norms, state


def _forward(backend: str, sizes: Sizes, qkv: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
    y, norms, state = _empty_outputs(backend, sizes, qkv, weights)
    if sizes.batch:
        _launcher(backend).forward(qkv, weights, sizes, y, norms, state)
    return y, norms, state


def _backward(
    backend: str, sizes: Sizes, grad_y: Tensor, norms: Tensor, state: Tensor, qkv: Tensor, weights: Weights
) -> list[Tensor | None]:
    """The gradients of `qkv` and of each weight, perhaps in a wider dtype."""
    if not sizes.batch:
        return [None if x is None else x.new_zeros(x.shape) for x in (qkv, *weights)]
    grad_qkv, grads = _launcher(backend).backward(grad_y, qkv, weights, sizes, norms, state)
    if weights.key_pos is None or grads.key_pos is not None:
        return [grad_qkv, *grads]
    table = grad_qkv.narrow(2, sizes.channels, sizes.channels).sum(0, dtype=torch.float32)
    key_pos_prefix = table[: sizes.prefix] if sizes.prefix else None
    return [grad_qkv, table[sizes.prefix :].view(weights.key_pos.shape), key_pos_prefix, *grads[2:]]


def _differentiable_backward(
    layout: list[int], grad_y: Tensor, qkv: Tensor, *tensors: Tensor | None
) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients, which the kernels' backward pass cannot give."""
    heads, height, width, prefix, window, power = layout
    settings = Settings(heads, height, width, prefix, window, float(power))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases, or the weights of a layer that is used twice would count again, behind `qkv`.
        inputs = [None if x is None else x.view_as(x) for x in (qkv, *tensors)]
        assert inputs[0] is not None
        y = portable.attend(inputs[0].float(), Weights(*inputs[1:]), settings).to(qkv.dtype)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    grads = iter(torch.autograd.grad(y, wanted, grad_y, create_graph=create_graph, allow_unused=True))
    return [next(grads) if x is not None and x.requires_grad else None for x in inputs]


class _EagerAttend(torch.autograd.Function):
    """The operator without the dispatcher, whose Python layers cost as much as a small image's kernels."""

    @staticmethod
    def forward(
        ctx: Any, by_name: bool, backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        weights = Weights(*tensors)
        ctx.by_name, ctx.backend, ctx.layout = by_name, backend, layout
        ctx.sizes = checked_sizes(qkv, weights, layout)
        y, norms, state = _forward(backend, ctx.sizes, qkv, weights)
        ctx.save_for_backward(norms, state, qkv, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad_y,), backend = grads, ctx.backend
        if ctx.by_name and torch.is_grad_enabled():
            raise RuntimeError(f"the {backend} backend has no second derivative; use 'auto' or 'portable'")
        if torch.is_grad_enabled() or is_batched(grad_y) or is_intercepted():
            return None, *_operator_gradients(ctx, grad_y)
        norms, state, qkv, *tensors = ctx.saved_tensors
        return None, None, None, *_backward(backend, ctx.sizes, grad_y, norms, state, qkv, Weights(*tensors))


def _forward_operator(
    backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    weights = Weights(*tensors)
    return _forward(backend, checked_sizes(qkv, weights, layout), qkv, weights)


def _backward_operator(
    backend: str, layout: list[int], grad_y: Tensor, norms: Tensor, state: Tensor, *inputs: Any
) -> list[Tensor]:
    """The gradients of `qkv` and of each weight that is there."""
    qkv, weights = inputs[0], Weights(*inputs[1:])
    sizes = checked_sizes(qkv, weights, layout)
    expected = _empty_outputs(backend, sizes, qkv, weights)
    check_tensor("grad_y", grad_y, expected[0].shape, qkv)
    for name, kept, like in zip(("norms", "state"), (norms, state), expected[1:], strict=True):
        if (kept.shape, kept.dtype, kept.device) != (like.shape, like.dtype, like.device):
            raise ValueError(f"{name} must be what the forward pass returned")
    pairs = zip(inputs, _backward(backend, sizes, grad_y, norms, state, qkv, weights), strict=True)
    return [_alone(grad.to(x.dtype)) for x, grad in pairs if x is not None and grad is not None]


def _alone(grad: Tensor) -> Tensor:
    """Some gradients are slices of one sum, and an operator's results must not share memory."""
    return grad if grad.untyped_storage().nbytes() == grad.nbytes else grad.clone()


@torch.library.register_fake("lisa_models::attend", lib=_library)
def _(backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    weights = Weights(*tensors)
    return _empty_outputs(backend, checked_sizes(qkv, weights, layout), qkv, weights)


@torch.library.register_fake("lisa_models::attend_backward", lib=_library)
def _(
    backend: str, layout: list[int], grad_y: Tensor, norms: Tensor, state: Tensor, *inputs: Tensor | None
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.backend, ctx.layout, *tensors = inputs
    ctx.save_for_backward(*output[1:], *tensors)
    ctx.mark_non_differentiable(*output[1:])


def _operator_gradients(ctx: Any, grad_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    norms, state, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled() or is_batched(grad_y):
        return None, None, *_differentiable_backward(ctx.layout, grad_y, *inputs)
    grads = iter(
        torch.ops.lisa_models.attend_backward(ctx.backend, ctx.layout, grad_y, norms, state, *inputs)
    )
    return None, None, *[None if x is None else next(grads) for x in inputs]


_library.impl("attend", _forward_operator, "CompositeExplicitAutograd")
_library.impl("attend_backward", _backward_operator, "CompositeExplicitAutograd")
torch.library.register_autograd(
    "lisa_models::attend", _operator_gradients, setup_context=_setup_context, lib=_library
)


@register_flop_formula(torch.ops.lisa_models.attend, get_raw=True)
def _forward_flops(backend: str, layout: list[int], qkv: Tensor, *tensors: Tensor | None, **_: Any) -> int:
    """The matrix products and convolutions of `portable`."""
    weights = Weights(*tensors)
    sizes = read_sizes(qkv, weights, layout)
    d = sizes.head_width
    each_token = d if sizes.hops else 0  # q · z
    if weights.fc1_weight is not None:
        each_token += 2 * d * d + sizes.hops * d
    if sizes.readouts:
        each_token += (1 + sizes.has_core + sizes.readouts) * d * d  # R v, R L and the read-outs
    walk = max(sizes.readouts - 1, 0) * d**3
    convolution = sizes.height * sizes.width * d * sizes.conv_size**2
    return 2 * sizes.batch * sizes.heads * (sizes.tokens * each_token + walk + convolution)


@register_flop_formula(torch.ops.lisa_models.attend_backward, get_raw=True)
def _backward_flops(
    backend: str, layout: list[int], grad_y: Tensor, norms: Tensor, state: Tensor, *inputs: Any, **_: Any
) -> int:
    return 2 * _forward_flops(backend, layout, *inputs)  # each product has two operands
