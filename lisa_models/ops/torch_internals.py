"""Every private name of PyTorch that the package uses. Each has a test, which shows an upgrade's damage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_map_only

_USUAL_ROWS = 512  # of an input, for which oneDNN chooses a layout. It then takes any number
# What a `TorchFunctionMode` is handed, even where another library has replaced `F`'s name for it.
FUSED_ATTENTION = torch._C._nn.scaled_dot_product_attention
# Calls its first argument, whose side effects `torch.compile` then allows inside a checkpointed block.
call_with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer


def is_exported() -> bool:
    """Under `torch.export`, on which the ONNX exporter rests."""
    # Not `torch.compiler.is_exporting()`, which torch 2.11 also calls true under `torch.compile`.
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Under a transform of `torch.func`, or taking forward-mode gradients."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Under a mode that must see each operator, as fake tensors and `FlopCounterMode` do."""
    return is_in_torch_dispatch_mode()


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A custom operator's body runs below autograd. `torch.func` would serve, but refuses `save_on_cpu`."""
    guard, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_batched(x: Tensor) -> bool:
    """Whether `x` stands for a batch of tensors, as in a vectorised Jacobian."""
    return torch._C._functorch.is_batchedtensor(x) or torch._C._functorch.is_legacy_batchedtensor(x)


def parts_of(module: nn.Module) -> list[Any]:
    """Its `children()`, whose generators are too slow for every call of a small layer."""
    return [part for part in module._modules.values() if part is not None]


def has_hooks(*modules: nn.Module) -> bool:
    """Whether calling them can run any hook: their own, their parts', or one that is set for all modules."""
    left, shared = list(modules), nn.modules.module
    while left:
        module = left.pop()
        if has_own_hooks(module):
            return True
        if module._modules:
            left += parts_of(module)
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def backward_step() -> tuple[int, int] | None:
    """Which node of which backward pass this thread is running, if any."""
    if torch.compiler.is_compiling():
        return None
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())


def never_compiled_alone(function: Callable) -> Callable:
    """`torch.compile` still traces it as part of a caller, but otherwise leaves it to Python."""
    skip_code(function.__code__)
    return function


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return tree_map_only(Tensor, function, nested)


def pack(weight: Tensor) -> Tensor:
    """A linear layer's weight in oneDNN's layout. It has none for bf16 on a CPU without AVX-512."""
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [_USUAL_ROWS, weight.shape[1]])
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def unpack(packed: Tensor) -> Tensor:
    return packed.to_dense().T.contiguous() if packed.dtype == torch.int8 else packed.to_dense()


def packed_linear(x: Tensor, packed: Tensor, bias: Tensor | None, gelu: str | None) -> Tensor:
    """`gelu` is the `approximate` of a GELU that is applied while the product is still in registers."""
    if packed.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "gelu" if gelu else "none", [], gelu or "")
    y = F.linear(x, packed, bias)
    return F.gelu(y, approximate=gelu) if gelu else y


def packed_int8_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """In fp32, for `x` in uint8 with its zero at 128, and one of `scales` for each output."""
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    product = torch.ops.onednn.qlinear_pointwise
    return product(x, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
