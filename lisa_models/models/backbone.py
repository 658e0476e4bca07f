"""The skeleton of every family: timm's model contract, and what the pyramids share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from timm.layers import calculate_drop_path_rates, trunc_normal_
from timm.models._features import feature_take_indices
from timm.models._input import update_model_input_size
from timm.models._manipulate import MATCH_PREV_GROUP
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import number, refuse_given, whole_number
from lisa_models.models.blocks import Block, Stages, to_map, to_tokens

ImageSize = int | Sequence[int]
DEFAULT_AGENTS = (9, 16, 49, 49)  # as in Agent-PVT


class Backbone(nn.Module):
    """A row of levels (a pyramid's stages, or a ViT's blocks), a final norm and a classifier.

    A family calls this constructor, builds its levels and `norm`, and calls `_finish`; it also supplies
    `_run_levels`. A level's output is a map `(batch, C, H, W)`, or tokens `(batch, n, C)` in a ViT and
    wherever there is a class token. `factory` builds the layers of `attention`, with `attention_options`.
    """

    levels_name = "stages"
    classifier_name = "head"
    __jit_ignored_attributes__ = ("factory",)
    if TYPE_CHECKING:  # timm sets it, and TorchScript must not see its type
        pretrained_cfg: dict[str, Any]

    def __init__(
        self,
        widths: Sequence[int],
        reductions: Sequence[int],
        pads_input: bool,
        /,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str | None = None,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        attention: str | None = None,
        **attention_options: Any,
    ) -> None:
        super().__init__()
        self.factory = AttentionFactory(attention, attention_options)
        self.in_chans = whole_number("in_chans", in_chans, 3, minimum=1)
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": width, "reduction": reduction, "module": f"{self.levels_name}.{index}"}
            for index, (width, reduction) in enumerate(zip(widths, reductions, strict=True))
        ]
        self.reductions = list(reductions)
        self.single_scale = len(set(zip(widths, reductions, strict=True))) == 1
        self.num_features = self.head_hidden_size = widths[-1]
        self.pads_input = pads_input  # whether a partial patch at the border makes a token or is dropped
        self.img_size = checked_sides("img_size", img_size, self.smallest_side())
        self.output_fmt = "NCHW"
        self.num_prefix_tokens = 0
        self.has_cls_token = False
        self.is_pruned = False
        self.norm: nn.Module
        self._head_options = num_classes, global_pool, number("drop_rate", drop_rate, 0, 0, 1)
        self._options: dict[str, Any] = {"drop_path_rate": number("drop_path_rate", drop_path_rate, 0, 0, 1)}

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        """The last level's normalised output, laid out as `output_fmt` says."""
        none: list[int] = []
        return self.norm(self._run_levels(x, none, len(self.reductions))[0])

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.head_drop(self._pooled(x))
        if pre_logits:
            return x
        if self.global_pool == "" and self.output_fmt == "NCHW":
            return self.head(x.movedim(1, -1)).movedim(-1, 1)
        return self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        return_prefix_tokens: bool = False,
    ) -> Any:
        """The final features and a list of the levels' outputs, or that list alone.

        Args:
            indices: the levels to take. An integer means the last n, and `None` all.
            norm: apply the final norm to the outputs that it fits: all of a ViT's, and a pyramid's last.
            stop_early: skip the levels after the last one taken.
            output_fmt: `"NCHW"` or `"NLC"`.
            return_prefix_tokens: give `(output, prefix tokens)` pairs.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be 'NCHW' or 'NLC', got {output_fmt!r}")
        take, last = feature_take_indices(len(self.reductions), indices)
        count = last + 1 if stop_early or intermediates_only else len(self.reductions)
        final, taken = self._run_levels(x, take, count)
        outputs: list[Any] = []
        for index in take:
            tap = self._normalised(taken[index], index) if norm else taken[index]
            output = self._laid_out(tap, x, output_fmt)
            if return_prefix_tokens:
                prefix = tap[:, : self.num_prefix_tokens] if tap.ndim == 3 else to_tokens(tap)[:, :0]
                outputs.append((output, prefix))
            else:
                outputs.append(output)
        return outputs if intermediates_only else (self._normalised(final, count - 1), outputs)

    def feature_maps(self, x: Tensor, take: list[int], norm: bool, output_fmt: str) -> list[Tensor]:
        """`forward_intermediates` with one return type, for TorchScript. Indices are absolute."""
        taken = self._run_levels(x, take, max(take) + 1)[1]
        return [
            self._laid_out(self._normalised(taken[i], i) if norm else taken[i], x, output_fmt) for i in take
        ]

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] | None = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove all that the given levels do not need, and return their absolute indices."""
        take, last = feature_take_indices(len(self.reductions), indices)  # type: ignore[arg-type]
        loses_scale = last < len(self.reductions) - 1 and not self.single_scale
        self.is_pruned |= prune_norm or last < len(self.reductions) - 1
        del self.levels()[last + 1 :]
        self.feature_info, self.reductions = self.feature_info[: last + 1], self.reductions[: last + 1]
        if prune_norm or loses_scale:
            self.norm = nn.Identity().train(self.training)
        if loses_scale:  # the class token lives in a pyramid's last stage, and the head fits only its width
            self.num_features = self.head_hidden_size = self.feature_info[last]["num_chs"]
            self.output_fmt, self.num_prefix_tokens, self.has_cls_token = "NCHW", 0, False
        if prune_head or loses_scale:
            self._remove_head()
        return take

    def get_classifier(self) -> nn.Module:
        return self.get_submodule(self.classifier_name)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        num_classes = whole_number("num_classes", num_classes, 0, minimum=0)
        if global_pool is not None:
            if global_pool not in (choices := self._pool_choices()):
                raise ValueError(f"global_pool must be one of {choices} for this model, got {global_pool!r}")
            self.global_pool: str = global_pool
        self.num_classes = num_classes
        self.head_hidden_size = self.num_features * (2 if self.global_pool == "token_avg" else 1)
        like = next(self.parameters())
        classifier: nn.Module = nn.Identity()
        if num_classes:
            classifier = nn.Linear(self.head_hidden_size, num_classes, device=like.device, dtype=like.dtype)
            _init_linear(classifier)
        self.set_submodule(self.classifier_name, classifier.train(self.training))

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for module in self.modules():
            if isinstance(module, Block):
                module.grad_checkpointing = enable

    def smallest_side(self) -> int:
        return 1 if self.pads_input else self.reductions[-1]

    def set_input_size(self, img_size: ImageSize | None = None) -> None:
        """Resize the position tables for good, which spares a resize in every forward pass at that size."""
        if img_size is None:
            return
        self.img_size = checked_sides("img_size", img_size, self.smallest_side())
        for level, grid in zip(self.levels(), self.grids(), strict=True):
            level.set_grid_size(grid)
        update_model_input_size(self, self.img_size)

    def no_weight_decay(self) -> set[str]:
        """Position tables, tokens, `scale` and `alpha_logit`: all that is no layer's weight or bias."""
        return {name for name, _ in self.named_parameters() if not name.endswith((".weight", ".bias"))}

    def group_matcher(self, coarse: bool = False, prefix: str = "") -> dict[str, Any]:
        level = rf"^{prefix}{self.levels_name}\.(\d+)\."
        levels = [(level, None)] if coarse else [(level + r"blocks\.(\d+)\.", None), (level, (-1,))]
        return {
            "stem": rf"^{prefix}(?:cls_token|reg_token|pos_embed|patch_embed)",
            "blocks": [*levels, (rf"^{prefix}norm\.", MATCH_PREV_GROUP)],
        }

    def init_weights(self) -> None:
        """Reset every tensor, as is needed after `to_empty`."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                _init_linear(module)
            elif reset := getattr(module, "reset_parameters", None):
                reset()
        self._reset_attentions()

    def init_non_persistent_buffers(self) -> None:
        """There are none to rebuild: masks and indices are made in each forward pass, for its own size."""

    def levels(self) -> Any:
        return getattr(self, self.levels_name)

    def grids(self) -> list[tuple[int, int]]:
        """Each level's grid at `img_size`."""
        return [self._grid(self.img_size, reduction) for reduction in self.reductions]

    def resolved_options(self) -> dict[str, Any]:
        """The keywords that rebuild this model as it now is, defaults included."""
        return {
            "img_size": self.img_size,
            "in_chans": self.in_chans,
            "num_classes": self.num_classes,
            "global_pool": self.global_pool,
            "drop_rate": self.head_drop.p,
            **self._options,
            **self.factory.options,
        }

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        """The output of the first `count` levels, and by index those of the levels in `take`."""
        raise NotImplementedError

    def _pool_choices(self) -> tuple[str, ...]:
        return ("token", "token_avg") * self.has_cls_token + ("avg", "max", "avgmax", "")

    def _pooled(self, x: Tensor) -> Tensor:
        return pool(x, self.global_pool, self.num_prefix_tokens)

    def _remove_head(self) -> None:
        lost_its_token = self.global_pool.startswith("token") and not self.has_cls_token
        self.reset_classifier(0, "avg" if lost_its_token else None)

    def _drop_path_rates(self, depths: Sequence[int]) -> Any:
        """Each stage's list of rates, which rise linearly over the whole network."""
        return calculate_drop_path_rates(self._options["drop_path_rate"], list(depths), stagewise=True)

    def _finish(self, **options: Any) -> None:
        """Add the classifier, record the family's own options, and draw the linear layers' weights."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                _init_linear(module)
        num_classes, global_pool, drop_rate = self._head_options
        self.head_drop = nn.Dropout(drop_rate)
        self.head: nn.Module = nn.Sequential()  # replaced below, except that Swin puts its `fc` inside
        default_pool = "token" if self.has_cls_token else "avg"
        self.reset_classifier(num_classes, default_pool if global_pool is None else global_pool)
        self._record(**options)
        self._reset_attentions()

    def _reset_attentions(self) -> None:
        """A layer has the last word on its own linear layers, such as a gate that starts at zero."""
        for module in self.modules():
            if isinstance(module, self.factory.layer_class) and hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def _record(self, **options: Any) -> None:
        self._options = self._options | options
        # timm's `save_for_hf` writes these. Left to it, defaults would be derived anew from a changed head.
        self._model_args = self.resolved_options()

    def _normalised(self, x: Tensor, index: int) -> Tensor:
        return self.norm(x) if self.single_scale or index == len(self.reductions) - 1 else x

    def _laid_out(self, x: Tensor, images: Tensor, output_fmt: str) -> Tensor:
        return _laid_out(x, images, self.reductions[-1], self.pads_input, self.num_prefix_tokens, output_fmt)

    def _grid(self, size: tuple[int, int], reduction: int) -> tuple[int, int]:
        return _cells(size, reduction, self.pads_input)


class Pyramid(Backbone):
    """Stages that each halve the map. `linear_stages` get the attention, and the others keep softmax.

    An attention that stands in for softmax fills no stage by default, so that the model has softmax's state
    dict. It then replaces only the host's global products; see `_stand_in`.
    """

    pads_input = True
    if TYPE_CHECKING:  # Swin has `layers` in their place
        stages: Stages

    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int],
        first_reduction: int,
        /,
        linear_stages: Sequence[int] | None = None,
        **shared: Any,
    ) -> None:
        count = len(depths)
        super().__init__(widths, [first_reduction * 2**s for s in range(count)], self.pads_input, **shared)
        self.factory.set_default("num_agents", DEFAULT_AGENTS[:count])
        self.linear_stages = _linear_stages(self.factory, linear_stages, count)
        self.has_stand_in = not (self.linear_stages or self.factory.is_softmax)
        self._options |= {"depths": depths, "linear_stages": self.linear_stages or None}

    def _stand_in(self, num_heads: int) -> nn.Module:
        """What replaces the last stage's global softmax product: a layer from `[q, k, v]` to `y`."""
        layer = self.factory.build(self.num_features, num_heads, self.grids()[-1], self.num_prefix_tokens)
        layer.qkv, layer.proj = nn.Identity(), nn.Identity()  # the host keeps its own, named as published
        return layer

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        return self.stages.run(images, take, count)


def _init_linear(linear: nn.Linear) -> None:
    if linear.weight.is_meta:  # there is nothing to fill, and pretending to is slow
        return
    trunc_normal_(linear.weight, std=0.02)
    if linear.bias is not None:
        nn.init.zeros_(linear.bias)


@torch.fx.wrap
def pool(x: Tensor, global_pool: str, num_prefix_tokens: int) -> Tensor:
    if global_pool == "":
        return x
    if global_pool == "token_avg":  # DINOv2's classifiers read the class token beside the mean patch
        return torch.cat([x[:, 0], x[:, num_prefix_tokens:].mean(1)], dim=-1)
    return global_pool_nlc(to_tokens(x) if x.ndim == 4 else x, global_pool, num_prefix_tokens)


@torch.fx.wrap
def _laid_out(
    x: Tensor, images: Tensor, reduction: int, is_padded: bool, num_prefix_tokens: int, output_fmt: str
) -> Tensor:
    """A level's output without its prefix tokens. Only the last scale, at `reduction`, comes as tokens."""
    if x.ndim == 3:
        grid = _cells((images.shape[2], images.shape[3]), reduction, is_padded)
        x = to_map(x[:, num_prefix_tokens:], grid)
    return to_tokens(x) if output_fmt == "NLC" else x.contiguous()


def _cells(size: tuple[int, int], reduction: int, is_padded: bool) -> tuple[int, int]:
    padding = reduction - 1 if is_padded else 0
    return (size[0] + padding) // reduction, (size[1] + padding) // reduction


def checked_sides(name: str, size: ImageSize, minimum: int) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be one number or (height, width), got {size!r}")
    return whole_number(name, sides[0], 0, minimum), whole_number(name, sides[1], 0, minimum)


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


def _linear_stages(factory: AttentionFactory, given: Sequence[int] | None, stages: int) -> tuple[int, ...]:
    if factory.is_softmax:
        refuse_given("attention='softmax' has no linear stages", linear_stages=given)
        return ()
    if given is None:
        return () if factory.follows_softmax else tuple(range(stages))
    if not isinstance(given, list | tuple) or not given or any(s not in range(stages) for s in given):
        raise ValueError(
            f"linear_stages must list some of the stages 0 to {stages - 1}, got {given!r}; "
            "for none, use attention='softmax'"
        )
    return tuple(sorted(set(given)))
