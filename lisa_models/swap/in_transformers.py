"""Replacing the product in transformers' attention modules, through its `AttentionInterface`.

A module looks its attention function up by a name in its config. That config is shared with other towers and
other models, and is saved, so each module gets a view of it in which only that name differs.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lisa_models.swap.product import LandmarkProduct, stay_exact

_NAME = "lisa_landmark_product"


def attends(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _forward_of(module).__code__.co_names


def install(module: Any, product: LandmarkProduct) -> None:
    module.config = _ConfigView(
        module.config, product, _forward_of(module).__globals__["eager_attention_forward"]
    )


def remove(module: Any) -> None:
    if is_installed(module):
        module.config = module.config.original


def is_installed(module: nn.Module) -> bool:
    return isinstance(getattr(module, "config", None), _ConfigView)


def _forward_of(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


class _ConfigView:
    _attn_implementation = _NAME

    def __init__(self, original: Any, product: LandmarkProduct, eager: Callable) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        ALL_ATTENTION_FUNCTIONS.register(_NAME, _attend)
        self.original, self.product, self.eager = original, product, eager

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __reduce__(self) -> tuple:
        return _ConfigView, (self.original, self.product, self.eager)  # another process must register too


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    view = module.config
    if view.product.saves_time(q.shape[2]):
        if kwargs.get("output_attentions", view.original.output_attentions):
            stay_exact("output_attentions asks for the whole matrix")
        else:
            masked = attention_mask is not None and not view.product.tracker.mask_is_blank
            masked = masked or bool(kwargs.get("is_causal"))
            y = view.product.attend(
                q, k, v, kwargs.get("scaling"), masked=masked, dropout=kwargs.get("dropout", 0)
            )
            if y is not None:
                return y.transpose(1, 2).contiguous(), None
    name = view.original._attn_implementation
    if name in (None, "eager"):
        return view.eager(module, q, k, v, attention_mask, **kwargs)
    if name != "sdpa":  # flash attention reads its own name from the module's config
        module = copy.copy(module)
        module.config = view.original
    return ALL_ATTENTION_FUNCTIONS[name](module, q, k, v, attention_mask, **kwargs)
