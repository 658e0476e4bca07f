"""Every private name of PyTorch that the package uses. Each has a test, which shows an upgrade's damage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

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


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs any hook: its own, or one that is set for all modules."""
    shared = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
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
