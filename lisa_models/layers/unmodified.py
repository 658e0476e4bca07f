"""Whether a kernel may read a module's weights in place of calling it.

It may not once adapters, quantisers, pruning, offloading or a hook have a part in what the module computes.
"""

from typing import Any

from timm.layers import Mlp
from torch import Tensor, nn

from lisa_models.ops.torch_internals import has_hooks, is_exported, parts_of

_GATE = [nn.Linear, nn.ReLU, nn.Dropout, nn.Identity, nn.Linear, nn.Dropout]


def plain_gate_tensors(gate: Any) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """The weight and bias of `fc1`, and then of `fc2`."""
    if not is_just(gate, Mlp):
        return None
    parts = parts_of(gate)
    if [type(part) for part in parts if "forward" not in part.__dict__] != _GATE or len(parts) != len(_GATE):
        return None
    fc1, _, drop1, _, fc2, drop2 = parts
    if drop1.p or drop2.p or fc1.in_features != 2 * fc1.out_features:
        return None
    first, second = _plain_tensors(fc1), _plain_tensors(fc2)
    return None if first is None or second is None else first + second


def plain_convolution_tensors(conv: Any) -> tuple[Tensor, Tensor] | None:
    if not is_just(conv, nn.Conv2d):
        return None
    reach = conv.kernel_size[0] // 2
    is_plain = (
        conv.groups == conv.in_channels == conv.out_channels
        and conv.kernel_size == (2 * reach + 1, 2 * reach + 1)
        and conv.padding == (reach, reach)
        and conv.padding_mode == "zeros"
        and conv.stride == conv.dilation == (1, 1)
    )
    return _plain_tensors(conv) if is_plain else None


def is_just(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def _plain_tensors(module: Any) -> tuple[Tensor, Tensor] | None:
    """Some quantisers swap only the weight, for a subclass of tensor. An export's are always stand-ins."""
    weight, bias = module.weight, module.bias
    is_plain = bias is not None and (type(weight) in (nn.Parameter, Tensor) or is_exported())
    return (weight, bias) if is_plain else None
