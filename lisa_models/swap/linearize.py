"""`linearize`: checks the whole request, and only then changes the model."""

import functools
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, TypeVar

from torch import nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.swap import in_timm, in_transformers, own_hosts, timm_layers
from lisa_models.swap.product import LandmarkProduct
from lisa_models.swap.towers import Tower, as_tower, nothing_to_replace

Model = TypeVar("Model", bound=nn.Module)
Change = Callable[[], None]


def linearize(
    model: Model, attention: str = "landmark", *, blocks: Iterable[int] | None = None, **options: Any
) -> Model:
    """Replace the attention of every plain ViT inside `model`, in place, and return `model`.

    Args:
        attention: `"landmark"` needs no training, and changes nothing but the attention product. `"softmax"`
            undoes any swap. Any other attention replaces the layers of a timm ViT or one of ours, keeps their
            `qkv` and `proj`, and has to be trained.
        blocks: the indices of the blocks to change, all by default. The others stay as they are.
        options: the attention's own. Landmark attention takes `landmarks`, `window` and `exact_below`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"linearize takes a torch.nn.Module, such as a pipeline's `.model`; got {type(model).__name__}"
        )
    attention = "landmark" if attention is None else attention
    AttentionFactory(attention, options)  # refuses an unknown name or option
    options = {name: value for name, value in options.items() if value is not None}
    indices = _checked_indices(blocks)
    changes: list[Change] = []
    for module in model.modules():
        if isinstance(module, VisionTransformer):
            changes.append(own_hosts.plan(module, attention, _chosen(indices, len(module.blocks)), options))
        elif tower := as_tower(module):
            changes += _plan(tower, attention, _chosen(indices, len(tower.blocks)), options)
    if not changes:
        raise nothing_to_replace(model)
    for change in changes:
        change()
    return model


def _plan(tower: Tower, attention: str, chosen: list[int], options: dict[str, Any]) -> list[Change]:
    if attention not in ("landmark", "softmax") and not tower.in_timm:
        raise InputError(
            f"attention={attention!r} needs a ViT from timm, or one of ours, and "
            f"{type(tower.root).__name__} is from transformers; use attention='landmark', "
            "timm's copy of the model, or `lisa linearize`"
        )
    if attention == "landmark" and tower.shuffles and tower.embedding.config.mask_ratio:
        raise InputError(
            f"MAE drops {tower.embedding.config.mask_ratio:.0%} of its patches, and the rest fill no grid; "
            "load it with mask_ratio=0.0"
        )
    changes: list[Change] = []
    for index in chosen:
        paths = _attention_paths(tower, tower.blocks[index])
        if not paths and attention != "softmax":
            kind = type(getattr(tower.blocks[index], "attn", tower.blocks[index])).__name__
            raise InputError(
                f"block {index} has {kind}, whose forward is not timm's softmax attention; "
                "leave it out with blocks="
            )
        for path in paths:
            current = tower.blocks[index].get_submodule(path)
            new: Any = None
            # accelerate's `forward` only wraps the module's own.
            if attention != "softmax" and "forward" in vars(current) and not hasattr(current, "_old_forward"):
                raise InputError(
                    f"another tool has replaced the forward of block {index}'s attention; undo that first"
                )
            if attention == "landmark":
                new = LandmarkOptions(**options)
            elif attention != "softmax":
                new = timm_layers.build(tower, tower.blocks[index], current, attention, options)
            if new is not current:
                changes.append(functools.partial(_replace, tower, tower.blocks[index], path, new))
    return [
        *changes,
        functools.partial(_track_grid, tower),
        functools.partial(timm_layers.exempt_tables, tower),
    ]


def _replace(tower: Tower, block: nn.Module, path: str, new: LandmarkOptions | nn.Module | None) -> None:
    """Back to softmax, and from there to `new`."""
    library = in_timm if tower.in_timm else in_transformers
    module = timm_layers.remove(block.get_submodule(path))
    library.remove(module)
    if isinstance(new, LandmarkOptions):
        library.install(module, LandmarkProduct(tower.tracker, tower.num_prefix_tokens, new))
    elif new is not None:
        module = timm_layers.install(tower, module, new)
    if path:
        block.set_submodule(path, module)


def _track_grid(tower: Tower) -> None:
    tests = (in_timm.is_installed, in_transformers.is_installed, timm_layers.is_installed)
    tower.track_grid(any(test(module) for module in tower.blocks.modules() for test in tests))


def _attention_paths(tower: Tower, block: nn.Module) -> list[str]:
    """A block may hold several attentions, or be its own."""
    library = in_timm if tower.in_timm else in_transformers
    return [
        path
        for path, module in block.named_modules()
        if library.attends(module) or timm_layers.is_installed(module)
    ]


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
