"""`linearize`: finds a model's attentions, checks the whole request, and only then changes the model."""

import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer as TimmViT
from torch import nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.backbone import Backbone
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.swap import landmarks, trainable

Model = TypeVar("Model", bound=nn.Module)

_FUSED = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_INTERFACES = {"ALL_ATTENTION_FUNCTIONS", "dispatch_attention_fn"}  # of transformers, and of diffusers
_CAUSAL = "it is causal"


class _Site(NamedTuple):
    """An attention module, or one of our own models."""

    name: str
    module: Any
    why_left: str | None = None  # why landmark attention cannot serve it


def linearize(
    model: Model, attention: str = "landmark", *, blocks: Iterable[int] | None = None, **options: Any
) -> Model:
    """Replace the attention inside `model`, in place, and return `model`.

    Args:
        attention: `"landmark"` needs no training, and changes nothing but the attention product, in any
            module that uses torch's fused attention or transformers' attention interface. `"softmax"` undoes
            any swap. Any other attention replaces the layers of a timm ViT or one of ours, keeps their `qkv`
            and `proj`, and has to be trained.
        blocks: the indices of the blocks to change, all by default. The others stay as they are.
        options: the attention's own. Landmark attention takes `tolerance` and `exact_below`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"linearize takes a torch.nn.Module, such as a pipeline's `.model`; got {type(model).__name__}"
        )
    attention = "landmark" if attention is None else attention
    AttentionFactory(attention, options)  # refuses an unknown name or option
    options = {name: value for name, value in options.items() if value is not None}
    indices, sites = _checked_indices(blocks), list(_find(model))
    vits = [module for module in model.modules() if isinstance(module, TimmViT | Eva)]
    changes: list[Callable[[], None]] = [
        trainable.plan_own(vit, attention, _chosen(indices, len(vit.blocks)), options)
        for _, vit, _ in sites
        if isinstance(vit, VisionTransformer)
    ]
    others = _in_blocks(model, [site for site in sites if not isinstance(site.module, Backbone)], indices)
    if attention in ("landmark", "softmax"):
        chosen = LandmarkOptions(**options) if attention == "landmark" else None
        changes += [partial(_swap, model, site, chosen) for site in others if not (chosen and site.why_left)]
    else:
        for vit in vits:
            changes += trainable.plan(vit, attention, _chosen(indices, len(vit.blocks)), options)
    if not changes:
        raise _nothing_to_replace(model, attention, sites)
    if attention == "landmark":
        for reason in {site.why_left for site in others if site.why_left} - {_CAUSAL}:
            landmarks.stay_exact(reason)
    for change in changes:
        change()
    for vit in vits:
        trainable.track_grid(vit)
    _guard_fast_paths(model)
    if (log := logging.getLogger("lisa_models")).isEnabledFor(logging.INFO):
        log.info(describe_attention(model))
    return model


def describe_attention(model: nn.Module) -> str:
    """What `linearize` has changed in `model` and what it has left. Modules that are alike share a line."""
    lines: Counter[tuple[str, str]] = Counter()
    for name, module, why_left in _find(model):
        if isinstance(module, Backbone) or trainable.is_installed(module):
            options = module.resolved_options() if isinstance(module, Backbone) else module.timm_call.options
            state = options["attention"]
            if options.get("blocks"):
                state += f" in blocks {options['blocks']}"
        elif not why_left and (swap := landmarks.swap_of(module)):
            state = "landmark, " + ", ".join(f"{key}={value}" for key, value in vars(swap.options).items())
        else:
            state = f"left exact, because {why_left}" if why_left else "softmax"
        lines[re.sub(r"(?<![^._])\d+", "*", name) or type(model).__name__, state] += 1
    return "\n".join(f"{count} of {name}: {state}" for (name, state), count in lines.items())


def _swap(model: nn.Module, site: _Site, options: LandmarkOptions | None) -> None:
    """Back to softmax, and from there to landmark attention if there are `options`."""
    module = trainable.remove(site.module)
    if module is not site.module:
        model.set_submodule(site.name, module)
    landmarks.remove(module)
    if options:
        names = _names_in_reach(module)
        known = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
        eager = [known[name] for name in names & known.keys() if name.endswith("eager_attention_forward")]
        swap = landmarks.Swap(options, recomputes="checkpoint" in names)
        swap.eager = eager[0] if len(eager) == 1 and hasattr(module, "config") else None
        landmarks.install(module, swap)


def _guard_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, tuple(landmarks.FAST_PATHS)):
            inner = [landmarks.swap_of(part) for part in module.modules() if part is not module]
            landmarks.remove(module)
            if options := [swap.options for swap in inner if swap]:
                landmarks.install(module, landmarks.Swap(min(options, key=lambda one: one.exact_below)))


def _find(module: nn.Module, name: str = "", can_fuse: bool = True) -> Iterator[_Site]:
    if isinstance(module, Backbone) or trainable.is_installed(module):
        yield _Site(name, module)
        return
    can_fuse = getattr(type(module), "_supports_sdpa", can_fuse)  # a transformers model speaks for its layers
    inner: list[_Site] = []
    for key, child in module.named_children():
        inner += _find(child, f"{name}.{key}" if name else key, can_fuse)
    yield from inner
    names, kind = _names_in_reach(module), type(module).__name__
    if inner:
        if names & _FUSED:  # its mode would also take over the calls of those within
            yield _Site(name, module, f"{kind} holds other attentions; give its own a module to itself")
    elif not names & (_FUSED | _INTERFACES):
        if landmarks.swap_of(module):
            yield _Site(name, module, f"another tool has replaced its class with {kind}")
        elif "softmax" in names and re.search("Attention|Attn", kind):
            yield _Site(name, module, f"{kind} computes its softmax by hand")
    elif getattr(module, "is_causal", None) is True:
        yield _Site(name, module, _CAUSAL)
    elif not can_fuse and not names & _FUSED:
        yield _Site(name, module, f"transformers cannot run {kind} on fused attention")
    elif landmarks.has_foreign_forward(module):
        yield _Site(name, module, f"another tool has replaced the forward of {kind}; undo that first")
    else:
        yield _Site(name, module)


def _names_in_reach(module: nn.Module) -> set[str]:
    """Those in the code of its `forward`, and of the methods, functions and processors that this names."""
    own = [vars(module), *(vars(kind) for kind in type(module).__mro__ if kind is not nn.Module)]
    names, seen, pending = set(), set(), [space["forward"] for space in own[1:] if "forward" in space][:1]
    while pending:
        function = pending.pop()
        function = function.func if isinstance(function, partial) else function
        if not callable(function) or isinstance(function, type | nn.Module):
            continue
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        function = getattr(function, "__func__", function)
        names.add(getattr(function, "__name__", ""))
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            used, spaces = _names_in(function.__code__), [function.__globals__]
            spaces += [vars(spaces[0][key]) for key in used if isinstance(spaces[0].get(key), ModuleType)]
            names |= used
            spaces = [space for space in spaces if space.get("__name__", "").partition(".")[0] != "torch"]
            pending += [space[key] for space in own + spaces for key in used if key in space]
    return names


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(one) for one in code.co_consts if isinstance(one, CodeType)))


def _in_blocks(model: nn.Module, sites: list[_Site], indices: list[int] | None) -> list[_Site]:
    """Each list of blocks is counted by itself."""
    if indices is None:
        return sites
    places = [(site, place) for site in sites if (place := _place(model, site.name))]
    if places:
        _chosen(indices, max(depth for _, (_, depth) in places))  # refuses what no list has
    return [site for site, (index, depth) in places if index in indices or index - depth in indices]


def _place(model: nn.Module, name: str) -> tuple[int, int] | None:
    """Its block's index and their number, in the innermost list named like `blocks`, else the outermost."""
    place, parent, label = None, model, ""
    for key in name.split(".") if name else []:
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
        if is_list and (place is None or re.search("(block|layer)s?$", label)):
            place = list(parent._modules).index(key), len(parent._modules)
        parent, label = parent.get_submodule(key), key
    return place


def _checked_indices(blocks: Iterable[int] | None) -> list[int] | None:
    if blocks is None:
        return None
    indices = list(blocks) if isinstance(blocks, Iterable) else []
    if not indices or any(isinstance(index, bool) or not isinstance(index, Integral) for index in indices):
        raise InputError(f"blocks must list one or more indices, such as [0, 1] or range(6); got {blocks!r}")
    return [int(index) for index in indices]


def _chosen(indices: list[int] | None, depth: int) -> list[int]:
    if indices is None:
        return list(range(depth))
    if outside := [index for index in indices if not -depth <= index < depth]:
        raise InputError(f"blocks names block {outside[0]}, but the model's are 0 to {depth - 1}")
    return sorted({index % depth for index in indices})


def _nothing_to_replace(model: nn.Module, attention: str, sites: list[_Site]) -> InputError:
    if any(isinstance(site.module, Backbone) for site in sites):
        cause = "one of our pyramids gets its attention when it is created, from attention="
    elif not sites:
        cause = "it takes modules that call scaled_dot_product_attention or transformers' attention interface"
    elif attention not in ("landmark", "softmax"):
        cause = (
            f"attention={attention!r} needs a ViT from timm, or one of ours; use attention='landmark', "
            "timm's copy of the model, or `lisa linearize`"
        )
    else:
        reasons = (site.why_left for site in sites if site.why_left)
        cause = next(reasons, "none is in a list; leave blocks= out")
    return InputError(f"{type(model).__name__} has no attention that linearize can replace: {cause}")
