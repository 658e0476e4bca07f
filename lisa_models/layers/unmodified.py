"""Whether a kernel may read a module's weights in place of calling it.

It may not once adapters, quantisers, pruning, offloading or a hook have a part in what the module computes.
"""

from typing import Any

from timm.layers import Mlp
from torch import Tensor, nn

from lisa_models.ops.torch_internals import has_hooks, is_exported

_GATE = (nn.Linear, nn.ReLU, nn.Dropout, nn.Identity, nn.Linear, nn.Dropout)


def is_plain_gate(gate: Any) -> bool:
    parts = list(gate.children())
    if not is_just(gate, Mlp) or len(parts) != len(_GATE):
        return False
    for part, kind in zip(parts, _GATE, strict=True):
        if not is_just(part, kind) or (kind is nn.Dropout and part.p):
            return False
    fc1, fc2 = parts[0], parts[4]
    return fc1.in_features == 2 * fc1.out_features and _has_plain_tensors(fc1) and _has_plain_tensors(fc2)


def is_plain_convolution(conv: Any) -> bool:
    if not is_just(conv, nn.Conv2d):
        return False
    reach = conv.kernel_size[0] // 2
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and conv.kernel_size == (2 * reach + 1, 2 * reach + 1)
        and conv.padding == (reach, reach)
        and conv.padding_mode == "zeros"
        and conv.stride == conv.dilation == (1, 1)
        and _has_plain_tensors(conv)
    )


def is_just(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def _has_plain_tensors(module: Any) -> bool:
    """Some quantisers swap only the weight, for a subclass of tensor. An export's are always stand-ins."""
    return module.bias is not None and (type(module.weight) in (nn.Parameter, Tensor) or is_exported())
