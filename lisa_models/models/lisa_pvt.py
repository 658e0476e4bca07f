"""The Pyramid Vision Transformer, version 1 (Wang et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d, trunc_normal_
from torch import Tensor, nn

from lisa_models.layers.factors import Factors
from lisa_models.layers.options import flag, whole_number
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.models.backbone import Pyramid, per_stage, stage_depths, stage_heads
from lisa_models.models.blocks import Block, PatchEmbed, Stage, Stages, to_map, to_tokens
from lisa_models.models.build import pretrained_cfg, register_variant


class ReducedAttention(nn.Module):
    """PVT's softmax attention, whose keys and values come from a map that is `sr_ratio` times coarser."""

    def __init__(self, dim: int, num_heads: int, sr_ratio: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q = nn.Linear(dim, dim)
        self.kv = nn.Linear(dim, 2 * dim)
        self.proj = nn.Linear(dim, dim)
        self.sr = nn.Conv2d(dim, dim, sr_ratio, stride=sr_ratio) if sr_ratio > 1 else None
        self.norm = nn.LayerNorm(dim) if sr_ratio > 1 else nn.Identity()

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        q = self.q(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        if self.sr is not None:
            x = self.norm(to_tokens(self.sr(to_map(x, grid))))
        k, v = self.kv(x).unflatten(-1, (2, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class StandInAttention(ReducedAttention):
    """The last stage's weights around another product; see `Pyramid._stand_in`."""

    def __init__(self, dim: int, num_heads: int, product: Any) -> None:
        super().__init__(dim, num_heads, 1)
        self.product = product

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.proj(self.product(torch.cat([self.q(x), self.kv(x)], dim=-1), grid))

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        return self.product.factors(torch.cat([self.q(x), self.kv(x)], dim=-1), grid)


class PVTStage(Stage):
    """A stage with its own position table. With a class token it returns tokens, not a map."""

    def __init__(
        self, downsample: PatchEmbed, blocks: list[Block], grid: tuple[int, int], class_token: bool
    ) -> None:
        super().__init__(downsample, blocks)
        dim = downsample.proj.out_channels
        self.pos_embed = nn.Parameter(torch.empty(*grid, dim))
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim)) if class_token else None
        self.pos_embed_prefix = nn.Parameter(torch.empty(1, dim)) if class_token else None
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


class PyramidVisionTransformer(Pyramid):
    """Linear stages have heads of width 32 and no spatial reduction; softmax stages are as published.

    Args:
        class_token: by default there is one when the last stage is softmax. PVT's dense backbone has none.
        final_norm: FLatten's released classifier skips the norm ahead of its head.
    """

    pads_input = False

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        patch_size: int = 4,
        embed_dims: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        mlp_ratios: Sequence[float] | None = None,
        class_token: bool | None = None,
        final_norm: bool = True,
        **shared: Any,
    ) -> None:
        depths = stage_depths(depths)
        dims = per_stage("embed_dims", embed_dims, (64, 128, 320, 512), len(depths))
        patch_size = whole_number("patch_size", patch_size, 4, minimum=1)
        super().__init__(depths, dims, patch_size, **shared)
        linear, last = self.linear_stages, len(depths) - 1
        usual_heads = [max(1, dim // (32 if s in linear else 64)) for s, dim in enumerate(dims)]
        heads = stage_heads(num_heads, dims, usual_heads)
        mlp_ratios = per_stage("mlp_ratios", mlp_ratios, (8, 8, 4, 4), len(depths), whole=False)
        final_norm = flag("final_norm", final_norm, True)
        class_token = flag("class_token", class_token, last not in linear)
        if class_token and last in linear:
            raise ValueError(
                "PVT has a class token only when its last stage is softmax; leave class_token out"
            )
        if class_token:
            self.output_fmt, self.num_prefix_tokens, self.has_cls_token = "NLC", 1, True

        def attention_layer(s: int) -> nn.Module:
            if s in linear:
                return self.factory.build(dims[s], heads[s], self.grids()[s], stage=s)
            if s == last and self.has_stand_in:
                return StandInAttention(dims[s], heads[s], self._stand_in(heads[s]))
            return ReducedAttention(dims[s], heads[s], sr_ratio=2 ** (last - s))

        self.stages = Stages()
        for s, rates in enumerate(self._drop_path_rates(depths)):
            downsample = PatchEmbed(dims[s - 1] if s else self.in_chans, dims[s], 2 if s else patch_size)
            blocks = [Block(dims[s], attention_layer(s), mlp_ratios[s], rate) for rate in rates]
            self.stages.append(PVTStage(downsample, blocks, self.grids()[s], class_token and s == last))
        norm = nn.LayerNorm if class_token else LayerNorm2d
        self.norm = norm(dims[-1], eps=1e-6) if final_norm else nn.Identity()
        self._finish(
            patch_size=patch_size,
            embed_dims=dims,
            num_heads=heads,
            mlp_ratios=mlp_ratios,
            class_token=class_token,
            final_norm=final_norm,
        )


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"depths": (2, 2, 2, 2)},
    "small": {"depths": (3, 4, 6, 3)},
    "medium": {"depths": (3, 4, 18, 3)},
    "large": {"depths": (3, 8, 27, 3)},
}
for size, layout in SIZES.items():
    settings = pretrained_cfg("stages.0.downsample.proj", pool_size=(7, 7))
    register_variant(__name__, PyramidVisionTransformer, f"lisa_pvt_{size}", settings, **layout)
