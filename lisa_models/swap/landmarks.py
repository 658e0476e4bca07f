"""Landmark attention inside an attention module of any library, whose own `forward` does all the rest.

The module gets a subclass, whose `forward` runs the original under a `TorchFunctionMode` that answers torch's
fused attention. The mode belongs to one thread and one call, and recomputation enters it again.
"""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.dispatch import settled_backend
from lisa_models.ops.landmark import placeholder
from lisa_models.ops.landmark.attention import attend, fewest_keys, stays_exact
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.landmark.planning import Level
from lisa_models.ops.torch_internals import FUSED_ATTENTION, call_with_side_effects, has_own_hooks

# These skip their attention modules in inference, unless the attribute is false.
FAST_PATHS = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_SAM = ("SamVisionSdpaAttention", "SamHQVisionSdpaAttention")
_NO_TOKENS = torch.empty(0, 0)  # stands for inputs that come in a list or a dict
_EAGER_OR_FUSED = "lisa_eager_or_fused"
# A mode is off while it answers a function, so it misses the attention inside this one. This copy is never
# handed to a mode, and can run under ours. torch 2.11 has no `redispatch_function`.
_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    {name: value for name, value in vars(F).items() if name != "__name__"}
    | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


@dataclass
class Swap:
    """What a changed module keeps, as its `landmark_swap`."""

    options: LandmarkOptions
    recomputes: bool = False  # whether its own code uses gradient checkpointing
    eager: Callable | None = None  # in transformers, its model's own eager attention

    def approximates(self, tokens: int, device: torch.device) -> bool:
        return self.options.tolerance > 0 and tokens >= fewest_keys(device, self.options)

    def wants(self, tokens: int, device: torch.device) -> bool:
        """Elsewhere the model's own code runs, so that its results keep every bit."""
        return placeholder.is_wanted() or self.approximates(tokens, device)


def install(module: Any, swap: Swap) -> None:
    module.landmark_swap = swap
    override(module, "forward", _forward)


def remove(module: Any) -> None:
    if vars(module).pop("landmark_swap", None):
        restore(module)


def swap_of(module: nn.Module) -> Swap | None:
    return vars(module).get("landmark_swap")


def has_foreign_forward(module: nn.Module) -> bool:
    """accelerate's only wraps the class's. transformers 5.0 leaves that very one on the instance."""
    is_own = getattr(module.forward, "__func__", None) is type(module).forward
    return "forward" in vars(module) and not (is_own or hasattr(module, "_old_forward"))


def stay_exact(reason: str) -> None:
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(f"this attention stays exact, at quadratic cost, because {reason}", stacklevel=2)


def _forward(module: Any, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    swap = getattr(module, "landmark_swap", None)
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)][:2] or [_NO_TOKENS]
    is_graph = is_traced_or_exported() and not placeholder.is_wanted()
    if swap is None or is_graph or inputs[0].is_nested:
        return forward(module, *args, **kwargs)
    # Only an estimate, since layouts differ. The mode sees the true number.
    tokens = max(math.prod(x.shape[x.ndim > 2 : -1]) for x in inputs if x.ndim == inputs[0].ndim)
    is_wanted = swap.wants(tokens, inputs[0].device)
    for kind, switch in FAST_PATHS.items():
        if isinstance(module, kind):
            return forward(_twin(module, {switch: False}) if is_wanted else module, *args, **kwargs)
    if isinstance(module, nn.MultiheadAttention) and module.batch_first and not is_wanted:
        return forward(module, *args, **kwargs)  # any mode turns its fast path off
    mode = _Interceptor(swap, settled_backend(module))
    if getattr(module, "fused_attn", None) is False and inputs[0].ndim == 3 and is_wanted:  # timm's
        if hasattr(module, "attn_drop") and has_own_hooks(module.attn_drop):
            stay_exact("a hook on attn_drop asks for the whole matrix")
            return forward(module, *args, **kwargs)
        module, mode.scale = _twin(module, {"fused_attn": True}), getattr(module, "scale", None)
    elif swap.eager is not None and module.config._attn_implementation in (None, "eager"):
        module = _twin(module, {"config": _EagerConfig(module.config, mode)})
    elif is_wanted and type(module).__name__ in _SAM and module.use_rel_pos:
        forward = _sam_forward
    # torch.compile takes entering a mode for a side effect, which it forbids in a checkpointed block.
    result = call_with_side_effects(mode.run, forward, module, *args, **kwargs)
    if not mode.was_reached and swap.approximates(tokens, inputs[0].device):
        stay_exact(
            f"{type(module).__name__} did not call torch's scaled_dot_product_attention. Another library has "
            "replaced that function or the layer, or a setting such as attn_implementation chooses another"
        )
    return result


class _Interceptor(TorchFunctionMode):
    def __init__(self, swap: Swap, backend: str) -> None:
        super().__init__()
        self.swap, self.backend, self.was_reached = swap, backend, False
        self.scale: float | None = None  # of an unfused module, whose fused branch does not pass it on

    def run(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is FUSED_ATTENTION:  # also behind another library's wrapper
            self.was_reached = True
            kwargs = {"scale": self.scale, **kwargs} if isinstance(self.scale, float) else kwargs
            y = self._attend(*args, **kwargs)
            return func(*args, **kwargs) if y is None else y
        if func is F.multi_head_attention_forward:
            self.was_reached = True
            if not kwargs["need_weights"]:
                return self.run(_multi_head_attention, *args, **kwargs)
            queries, keys = len(args[0]), len(args[1])  # tokens come first
            if self.swap.approximates(keys, args[1].device) and Level.first(keys).pays(queries, keys):
                stay_exact("need_weights asks for the whole matrix; pass need_weights=False")
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """`None` leaves the call to torch."""
        swap = self.swap
        if not isinstance(query, Tensor) or query.is_nested or not swap.wants(key.shape[-2], key.device):
            return None
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        q, k, v = (_by_head(x, leading) for x in (query, key, value))
        if stays_exact(q, k, swap.options):
            return None
        keys = queries = None
        if attn_mask is not None:
            attn_mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
            attn_mask = attn_mask if len(leading) == 2 else _by_head(attn_mask, leading)
            keys, queries = _padding(attn_mask.expand(-1, -1, -1, k.shape[2]))
        if is_causal:
            stay_exact("it is causal")
        elif attn_mask is not None and keys is None:
            stay_exact("it has a bias, or a mask that hides more than padding")
        elif dropout_p:
            stay_exact("attention dropout is on; set its rate to 0")
        elif swap.recomputes and torch.is_grad_enabled():
            stay_exact("the module checkpoints its own steps, which would be recomputed exactly")
        else:
            y = attend(q, k, v, keys, scale, swap.options, self.backend)
            if attn_mask is not None and queries is not None:  # torch gives all that see no key one result
                blank = F.scaled_dot_product_attention(q[:, :, :1], k, v, attn_mask.amin(2, keepdim=True))
                y = torch.where(queries, y, blank)
            return y if len(leading) == 2 else y.reshape(*leading, *y.shape[2:])
        return None


def _by_head(x: Tensor, leading: torch.Size) -> Tensor:
    """`(batch, h, tokens, width)`. Fused attention takes any `leading` dimensions, and broadcasts them."""
    if len(leading) == 2 and x.shape[:-2] == leading:
        return x
    return x.expand(*leading, -1, -1).reshape(-1, leading[-1] if len(leading) > 1 else 1, *x.shape[-2:])


def _padding(mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The keys that a mask of padding shows, and the queries that see them, if some see nothing."""
    if mask.dtype == torch.bool and all(mask.shape[i] == 1 or mask.stride(i) == 0 for i in (1, 2)):
        return mask[:, :1, :1], None
    return (None, None) if mask.requires_grad or is_traced_or_exported() else _read_padding(mask)


@torch.compiler.disable
def _read_padding(mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    for part in (mask[:, :, :1], mask):  # the first row gives most biases away
        shown = part if part.dtype == torch.bool else part == 0
        if part.is_floating_point() and not (shown | (part <= torch.finfo(part.dtype).min / 2)).all():
            return None, None
    keys, queries = shown.any((1, 2), keepdim=True), shown.any(3, keepdim=True)
    if not (keys.any(3).all() and torch.equal(shown, keys & queries)):
        return None, None
    return keys, None if queries.all() else queries


def _sam_forward(module: Any, hidden_states: Tensor, output_attentions: bool = False) -> tuple[Tensor, None]:
    """SAM's bias is a row term plus a column term. Wider queries hold both, and wider keys pick their own."""
    height, width = hidden_states.shape[1:3]
    q, k, v = (
        module.qkv(hidden_states).unflatten(3, (3, module.num_attention_heads, -1)).movedim((3, 4), (0, 2))
    )
    by_row = torch.einsum("bnhwc,hkc->bnhwk", q, module.get_rel_pos(height, height, module.rel_pos_h))
    by_column = torch.einsum("bnhwc,wkc->bnhwk", q, module.get_rel_pos(width, width, module.rel_pos_w))
    # Softmax ignores a term's mean, which would only mislead the grouping of the queries.
    q = torch.cat([q * module.scale, *(term - term.mean(4, keepdim=True) for term in (by_row, by_column))], 4)
    rows, columns = (torch.eye(side, dtype=k.dtype, device=k.device) for side in (height, width))
    k = torch.cat([k, rows[:, None].expand_as(by_row), columns.expand_as(by_column)], 4)
    y = F.scaled_dot_product_attention(q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), scale=1.0)
    return module.proj(y.transpose(1, 2).reshape(hidden_states.shape)), None


class _EagerConfig:
    """A view of transformers' config, which is shared and saved, that names `_eager_or_fused` instead."""

    _attn_implementation = _EAGER_OR_FUSED

    def __init__(self, original: Any, mode: _Interceptor) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        if _EAGER_OR_FUSED not in ALL_ATTENTION_FUNCTIONS:
            ALL_ATTENTION_FUNCTIONS.register(_EAGER_OR_FUSED, _eager_or_fused)
        self.original, self.mode, self.fused = original, mode, ALL_ATTENTION_FUNCTIONS["sdpa"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def _eager_or_fused(module: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
    config = module.config
    config.mode.was_reached = True
    if config.mode.swap.wants(k.shape[2], k.device):
        # transformers 5.0 does not pass the keyword on, and wraps `forward` to collect the matrix.
        is_collected = not torch.compiler.is_compiling() and has_foreign_forward(module)
        if not (is_collected or kwargs.get("output_attentions", config.output_attentions)):
            kwargs["is_causal"] = False  # eager attention has only its mask
            return config.fused(module, q, k, *args, **kwargs)
        stay_exact("output_attentions asks for the whole matrix")
    return config.mode.swap.eager(module, q, k, *args, **kwargs)


def _twin(module: Any, changes: dict[str, Any]) -> Any:
    """The same module with other settings, which another thread's call does not see."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    twin.__dict__.update(changes)
    return twin


def override(module: Any, name: str, method: Callable) -> None:
    """Has `method(module, original, ...)` answer in place of one of the module's methods.

    It takes a subclass, since a method of the instance would bind `DataParallel`'s replicas to the original.
    """
    if not hasattr(module, "plain_class"):
        _set_class(module, _subclass(module.__class__, name, method))


def restore(module: Any) -> None:
    if "plain_class" in vars(type(module)):  # or another tool's subclass rests on ours, which is now idle
        _set_class(module, module.plain_class)


def _set_class(module: Any, kind: Any) -> None:
    is_own_method = "forward" in vars(module) and not has_foreign_forward(module)
    object.__setattr__(module, "__class__", kind)
    if hasattr(module, "_old_forward"):  # accelerate's hooks call the method that they found
        module._old_forward = kind.forward.__get__(module)
    elif is_own_method:
        del module.forward  # bound to the other class's


@functools.cache
def _subclass(plain: Any, name: str, method: Callable) -> type:
    @functools.wraps(getattr(plain, name))
    def overriding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, getattr(plain, name), *args, **kwargs)

    def set_attribute(self: Any, key: str, value: Any) -> None:
        is_replaced = key == "__class__" and not hasattr(value, "plain_class")  # as token merging does
        plain.__setattr__(self, key, _subclass(value, name, method) if is_replaced else value)

    def reduce(self: Any, protocol: int) -> tuple:
        return _blank, (plain, name, method), self.__getstate__()

    members = {name: overriding, "__setattr__": set_attribute, "__reduce_ex__": reduce, "plain_class": plain}
    # Sharding tools and tracers go by a class's names.
    kind = type(plain.__name__, (plain,), members | {"__module__": plain.__module__})
    return register_notrace_module(kind) if name == "forward" else kind


def _blank(plain: type, name: str, method: Callable) -> nn.Module:
    return object.__new__(_subclass(plain, name, method))
