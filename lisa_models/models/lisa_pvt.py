"""The Pyramid Vision Transformer, version 1 (Wang et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d, trunc_normal_
from torch import Tensor, nn

from lisa_models.layers.factors import Factors
from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import flag, whole_number
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.models.backbone import (
    Backbone,
    ImageSize,
    drop_path_rates,
    is_stand_in,
    linear_layout,
    per_stage,
    stage_depths,
    stage_heads,
    stand_in,
)
from lisa_models.models.blocks import Block, PatchEmbed, Stage, Stages, to_map, to_tokens
from lisa_models.models.build import pretrained_cfg, register_variant


class ReducedAttention(nn.Module):
    """PVT's softmax attention, whose keys and values come from a map that is `sr_ratio` times coarser."""

    def __init__(self, dim: int, num_heads: int, sr_ratio: int, **place: Any) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q = nn.Linear(dim, dim, **place)
        self.kv = nn.Linear(dim, 2 * dim, **place)
        self.proj = nn.Linear(dim, dim, **place)
        self.sr = nn.Conv2d(dim, dim, sr_ratio, stride=sr_ratio, **place) if sr_ratio > 1 else None
        self.norm = nn.LayerNorm(dim, **place) if sr_ratio > 1 else nn.Identity()

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        q = self.q(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        if self.sr is not None:
            x = self.norm(to_tokens(self.sr(to_map(x, grid))))
        k, v = self.kv(x).unflatten(-1, (2, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class StandInAttention(ReducedAttention):
    """The last stage's weights around another product; see `stand_in`."""

    def __init__(self, dim: int, num_heads: int, product: Any, **place: Any) -> None:
        super().__init__(dim, num_heads, 1, **place)
        self.product = product

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.proj(self.product(torch.cat([self.q(x), self.kv(x)], dim=-1), grid))

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        return self.product.factors(torch.cat([self.q(x), self.kv(x)], dim=-1), grid)


class PVTStage(Stage):
    """A stage with its own position table. With a class token it returns tokens, not a map."""

    def __init__(
        self,
        downsample: PatchEmbed,
        blocks: list[Block],
        grid: tuple[int, int],
        class_token: bool,
        **place: Any,
    ) -> None:
        super().__init__(downsample, blocks)
        dim = downsample.proj.out_channels
        self.pos_embed = nn.Parameter(torch.empty(*grid, dim, **place))
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim, **place)) if class_token else None
        self.pos_embed_prefix = nn.Parameter(torch.empty(1, dim, **place)) if class_token else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            trunc_normal_(parameter, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        tokens, grid = self.embed(x)
        tokens = self._run_blocks(tokens, grid)
        return to_map(tokens, grid) if self.cls_token is None else tokens

    def embed(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        x = self.downsample(x)
        grid = (x.shape[2], x.shape[3])
        x = to_tokens(x) + resize_table(self.pos_embed, grid).flatten(0, 1)
        if self.cls_token is not None and self.pos_embed_prefix is not None:
            x = torch.cat([(self.cls_token + self.pos_embed_prefix).expand(x.shape[0], -1, -1), x], dim=1)
        return x, grid

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        super().set_grid_size(grid)
        self.pos_embed = resized_parameter(self.pos_embed, grid)


class PyramidVisionTransformer(Backbone):
    """Linear stages have heads of width 32 and no spatial reduction; softmax stages are as published.

    Args:
        class_token: by default there is one when the last stage is softmax. PVT's dense backbone has none.
        final_norm: FLatten's released classifier skips the norm ahead of its head.
    """

    def __init__(
        self,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str | None = None,
        patch_size: int = 4,
        depths: Sequence[int] = (2, 2, 2, 2),
        embed_dims: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        mlp_ratios: Sequence[float] | None = None,
        class_token: bool | None = None,
        final_norm: bool = True,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        attention: str | None = None,
        linear_stages: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **attention_options: Any,
    ) -> None:
        factory = AttentionFactory(attention, attention_options)
        depths = stage_depths(depths)
        count, last = len(depths), len(depths) - 1
        linear = linear_layout(factory, linear_stages, count)
        dims = per_stage("embed_dims", embed_dims, (64, 128, 320, 512), count)
        heads = stage_heads(
            num_heads, dims, [max(1, dim // (32 if s in linear else 64)) for s, dim in enumerate(dims)]
        )
        mlp_ratios = per_stage("mlp_ratios", mlp_ratios, (8, 8, 4, 4), count, whole=False)
        patch_size = whole_number("patch_size", patch_size, 4, minimum=1)
        final_norm = flag("final_norm", final_norm, True)
        class_token = flag("class_token", class_token, last not in linear)
        if class_token and last in linear:
            raise ValueError(
                "PVT has a class token only when its last stage is softmax; leave class_token out"
            )
        super().__init__(dims, [patch_size * 2**s for s in range(count)], img_size, in_chans)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        if class_token:
            self.output_fmt, self.num_prefix_tokens, self.has_cls_token = "NLC", 1, True

        def attention_layer(s: int, grid: tuple[int, int]) -> nn.Module:
            if s in linear:
                return factory.build(dims[s], heads[s], grid, stage=s, **place)
            if s == last and is_stand_in(factory, linear):
                product = stand_in(factory, dims[s], heads[s], grid, self.num_prefix_tokens, **place)
                return StandInAttention(dims[s], heads[s], product, **place)
            return ReducedAttention(dims[s], heads[s], sr_ratio=2 ** (last - s), **place)

        self.stages = Stages()
        drop_paths = drop_path_rates(drop_path_rate, depths)
        for s, grid in enumerate(self.grids()):
            downsample = PatchEmbed(dims[s - 1] if s else in_chans, dims[s], 2 if s else patch_size, **place)
            blocks = [
                Block(dims[s], attention_layer(s, grid), mlp_ratios[s], rate, **place)
                for rate in drop_paths[s]
            ]
            self.stages.append(PVTStage(downsample, blocks, grid, class_token and s == last, **place))
        norm = nn.LayerNorm if class_token else LayerNorm2d
        self.norm = norm(dims[-1], eps=1e-6, **place) if final_norm else nn.Identity()
        self._finish(
            num_classes,
            global_pool,
            drop_rate,
            patch_size=patch_size,
            depths=depths,
            embed_dims=dims,
            num_heads=heads,
            mlp_ratios=mlp_ratios,
            class_token=class_token,
            final_norm=final_norm,
            drop_path_rate=drop_path_rate,
            linear_stages=linear or None,
            **factory.options,
        )

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        return self.stages.run(images, take, count)


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"depths": (2, 2, 2, 2)},
    "small": {"depths": (3, 4, 6, 3)},
    "medium": {"depths": (3, 4, 18, 3)},
    "large": {"depths": (3, 8, 27, 3)},
}
for size, layout in SIZES.items():
    settings = pretrained_cfg("stages.0.downsample.proj", pool_size=(7, 7))
    register_variant(__name__, PyramidVisionTransformer, f"lisa_pvt_{size}", settings, **layout)
