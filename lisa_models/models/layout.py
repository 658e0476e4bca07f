"""Resolving and checking the options that vary by stage or block."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from timm.layers import calculate_drop_path_rates
from torch import nn

from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import number, refuse_given, whole_number

DEFAULT_AGENTS = (9, 16, 49, 49)  # as in Agent-PVT


def stage_depths(depths: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(depths, list | tuple) or not 1 <= len(depths) <= 4:
        raise ValueError(
            f"depths must list the blocks in each of 1 to 4 stages, such as (2, 2, 2, 2); got {depths!r}"
        )
    return tuple(whole_number("depths", depth, 0, minimum=1) for depth in depths)


def per_stage(
    name: str, value: Any, default: Sequence[Any], stages: int, whole: bool = True
) -> tuple[Any, ...]:
    """One positive number for each stage. A single number serves them all."""
    if value is None:
        return tuple(default[:stages])
    values = value if isinstance(value, list | tuple) else (value,) * stages
    if len(values) != stages:
        raise ValueError(f"{name} needs one entry for each of the {stages} stages in depths, got {value!r}")
    return tuple(
        whole_number(name, v, 0, minimum=1) if whole else number(name, v, 0, 0.1, 64) for v in values
    )


def stage_heads(num_heads: Any, dims: Sequence[int], default: Sequence[int]) -> tuple[int, ...]:
    heads = per_stage("num_heads", num_heads, default, len(dims))
    if any(dim % count for dim, count in zip(dims, heads, strict=True)):
        raise ValueError(f"num_heads must divide each stage's width, {tuple(dims)}; got {heads}")
    return heads


def drop_path_rates(rate: float, depths: Sequence[int]) -> Any:
    """Each stage's list of rates, which rise linearly over the whole network."""
    return calculate_drop_path_rates(number("drop_path_rate", rate, 0, 0, 1), list(depths), stagewise=True)


def linear_layout(
    factory: AttentionFactory, linear_stages: Sequence[int] | None, stages: int
) -> tuple[int, ...]:
    """The stages that the factory fills. The others keep the host's softmax attention.

    An attention that stands in for softmax fills none by default, so that the model has softmax's state dict.
    It then replaces only the host's global products; see `stand_in`.
    """
    if factory.is_softmax:
        refuse_given("attention='softmax' has no linear stages", linear_stages=linear_stages)
        return ()
    factory.set_default("num_agents", DEFAULT_AGENTS[:stages])
    if linear_stages is None:
        return () if factory.follows_softmax else tuple(range(stages))
    is_list = isinstance(linear_stages, list | tuple)
    if not is_list or not linear_stages or any(stage not in range(stages) for stage in linear_stages):
        raise ValueError(
            f"linear_stages must list some of the stages 0 to {stages - 1}, got {linear_stages!r}; "
            "for none, use attention='softmax'"
        )
    return tuple(sorted(set(linear_stages)))


def is_stand_in(factory: AttentionFactory, linear: Sequence[int]) -> bool:
    return not (linear or factory.is_softmax)


def stand_in(
    factory: AttentionFactory,
    dim: int,
    num_heads: int,
    grid: tuple[int, int],
    num_prefix_tokens: int = 0,
    **place: Any,
) -> nn.Module:
    """What replaces a host's global softmax product: a layer from `[q, k, v]` to `y`."""
    layer = factory.build(dim, num_heads, grid, num_prefix_tokens, **place)
    layer.qkv, layer.proj = nn.Identity(), nn.Identity()  # the host has its own, under its published names
    return layer


def chosen_blocks(
    factory: AttentionFactory, blocks: Sequence[int] | None, depth: int
) -> tuple[int, ...] | None:
    """A ViT's blocks that the factory fills, or `None` where all blocks are alike."""
    if blocks is None:
        return None
    is_list = isinstance(blocks, list | tuple | range) and all(
        isinstance(index, Integral) and not isinstance(index, bool) for index in blocks
    )
    if not is_list or not blocks or not all(-depth <= index < depth for index in blocks):
        raise ValueError(
            f"blocks must list some of the blocks 0 to {depth - 1}, such as [0, -1], got {blocks!r}; "
            "for none, use attention='softmax'"
        )
    chosen = tuple(sorted({int(index) % depth for index in blocks}))
    return None if factory.is_softmax or len(chosen) == depth else chosen
