"""Replacing the product in timm's attention modules, whose own `forward` still does all the rest.

They hand `attn_mask` to torch's fused attention untouched, and torch gives a call to any argument that has a
`__torch_function__`. So a stand-in for the mask receives q, k and v, and no global state is involved.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch.nn.functional as F
from timm.layers import Attention, AttentionRope, register_notrace_module
from timm.models.eva import EvaAttention
from timm.models.vision_transformer import ParallelScalingBlock
from torch import Tensor, nn

from lisa_models.ops.torch_internals import has_own_hooks
from lisa_models.swap.product import LandmarkProduct, stay_exact

# Each `forward` that we know, and the place of `attn_mask` among its arguments after `x`.
_MASK_PLACES: dict[Callable, int] = {
    Attention.forward: 0,
    ParallelScalingBlock.forward: 0,
    AttentionRope.forward: 1,
    EvaAttention.forward: 1,
}


def attends(module: nn.Module) -> bool:
    return is_installed(module) or type(module).forward in _MASK_PLACES


def install(module: Any, product: LandmarkProduct) -> None:
    module.landmark_product = product
    _set_class(module, _with_landmarks(module.__class__))


def remove(module: Any) -> None:
    if is_installed(module):
        _set_class(module, module.plain_class)
        del module.landmark_product


def is_installed(module: nn.Module) -> bool:
    return "landmark_product" in vars(module)


def _set_class(module: Any, kind: Any) -> None:
    module.__class__ = kind
    if hasattr(module, "_old_forward"):  # accelerate's hooks call the method that they found
        module._old_forward = MethodType(kind.forward, module)


@functools.cache
def _with_landmarks(plain: Any) -> type:
    """A subclass, since an instance's `forward` would bind `DataParallel`'s replicas to the original."""
    place = _MASK_PLACES[plain.forward]

    @register_notrace_module
    class WithLandmarks(plain):
        plain_class = plain

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not self.landmark_product.saves_time(x.shape[1]):
                return plain.forward(self, x, *args, **kwargs)
            if not self.fused_attn and has_own_hooks(self.attn_drop):
                stay_exact("a hook on attn_drop asks for the whole matrix")
                return plain.forward(self, x, *args, **kwargs)
            named = {**dict(zip(("attn_mask", "is_causal"), args[place:], strict=False)), **kwargs}
            # timm reads `scale` only when it is not fused.
            module, scale = (self, None) if self.fused_attn else (_fused_twin(self), self.scale)
            named["attn_mask"] = _Catcher(self.landmark_product, named.get("attn_mask"), scale)
            return plain.forward(module, x, *args[:place], **named)

        def __reduce_ex__(self, protocol: Any) -> tuple:
            return _blank, (plain,), self.__getstate__()

    WithLandmarks.__name__ = WithLandmarks.__qualname__ = plain.__name__  # sharding tools go by the name
    return WithLandmarks


def _blank(plain: type) -> nn.Module:
    return object.__new__(_with_landmarks(plain))


def _fused_twin(module: nn.Module) -> nn.Module:
    """The same module with `fused_attn` on, which another thread's call does not see."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    twin.__dict__["fused_attn"] = True
    return twin


class _Catcher:
    def __init__(self, product: LandmarkProduct, mask: Tensor | None, scale: float | None) -> None:
        self.product, self.mask, self.scale = product, mask, scale

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        catcher, (q, k, v) = kwargs["attn_mask"], args
        kwargs = {"scale": catcher.scale, **kwargs, "attn_mask": catcher.mask}
        masked = catcher.mask is not None or kwargs.get("is_causal", False)
        y = catcher.product.attend(q, k, v, kwargs["scale"], masked=masked, dropout=kwargs["dropout_p"])
        return F.scaled_dot_product_attention(q, k, v, **kwargs) if y is None else y
