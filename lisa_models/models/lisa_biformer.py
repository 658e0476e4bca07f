"""BiFormer (Zhu et al., 2023). Linear attention takes the place of its bi-level routing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from lisa_models.layers.factors import Factors
from lisa_models.layers.options import refuse_given, whole_number
from lisa_models.models.backbone import Pyramid, per_stage, stage_depths, stage_heads
from lisa_models.models.blocks import (
    Block,
    Stage,
    Stages,
    from_windows,
    padding_to,
    to_map,
    to_tokens,
    to_windows,
)
from lisa_models.models.build import pretrained_cfg, register_variant
from lisa_models.ops.lisa.portable import merge_heads, split_heads

STEM_STRIDE = 4
ROUTES = (1, 4, 16)  # regions that each region attends to, by stage


@register_notrace_module
class RoutedAttention(nn.Module):
    """The map is cut into `n_win × n_win` regions, and each attends to the `routes` that are most like it."""

    def __init__(self, dim: int, num_heads: int, n_win: int, routes: int) -> None:
        super().__init__()
        self.num_heads, self.n_win, self.routes = num_heads, n_win, min(routes, n_win**2)
        self.scale = dim**-0.5  # as published: the full width, not a head's
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.lepe = nn.Conv2d(dim, dim, 5, padding=2, groups=dim)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        height, width = grid
        padding = (0, 0, 0, padding_to(width, self.n_win), 0, padding_to(height, self.n_win))
        qkv = self.qkv(F.pad(x.unflatten(1, grid), padding))
        size = (qkv.shape[1], qkv.shape[2])
        region = (size[0] // self.n_win, size[1] // self.n_win)
        q, k, v = to_windows(qkv, region).chunk(3, dim=-1)  # (batch, regions, tokens, C)

        affinity = q.detach().mean(2) @ k.detach().mean(2).transpose(1, 2)
        routes = affinity.topk(self.routes).indices  # (batch, regions, routes)
        image = torch.arange(x.shape[0], device=x.device)[:, None, None]
        k, v = k[image, routes].flatten(2, 3), v[image, routes].flatten(2, 3)
        y = F.scaled_dot_product_attention(self._heads(q), self._heads(k), self._heads(v), scale=self.scale)

        y = from_windows(y.transpose(1, 2).flatten(2), region, size)
        y = y + self.lepe(qkv.chunk(3, dim=-1)[2].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.proj(y.narrow(1, 0, height).narrow(2, 0, width).flatten(1, 2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class FullAttention(nn.Module):
    """BiFormer's last stage. As published, `qkv` has no bias and `lepe` reads the input, not the values."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.proj = nn.Linear(dim, dim)
        self.lepe = nn.Conv2d(dim, dim, 5, padding=2, groups=dim)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.proj(self._attend(self.qkv(x), grid) + to_tokens(self.lepe(to_map(x, grid))))

    def _attend(self, qkv: Tensor, grid: tuple[int, int]) -> Tensor:
        q, k, v = split_heads(qkv, 3 * self.num_heads).chunk(3, dim=1)
        return merge_heads(F.scaled_dot_product_attention(q, k, v))


class StandInAttention(FullAttention):
    """The same weights around another product; see `Pyramid._stand_in`."""

    def __init__(self, dim: int, num_heads: int, product: Any) -> None:
        super().__init__(dim, num_heads)
        self.product = product

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        return self.product.factors(self.qkv(x), grid)

    def _attend(self, qkv: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.product(qkv, grid)


def _halve(in_chans: int, dim: int) -> list[nn.Module]:
    return [nn.Conv2d(in_chans, dim, 3, stride=2, padding=1), nn.BatchNorm2d(dim)]


class BiFormer(Pyramid):
    """`n_win` is the regions per side in routed softmax stages: 7, or 8 in the published segmentors."""

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 8, 2),
        embed_dims: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        mlp_ratio: float = 3.0,
        n_win: int | None = None,
        **shared: Any,
    ) -> None:
        depths = stage_depths(depths)
        dims = per_stage("embed_dims", embed_dims, (64, 128, 256, 512), len(depths))
        super().__init__(depths, dims, STEM_STRIDE, **shared)
        self.factory.set_default("use_key_pos", False)
        linear, last = self.linear_stages, len(depths) - 1
        published = [8 if s == last and s not in linear else max(1, dim // 32) for s, dim in enumerate(dims)]
        heads = stage_heads(num_heads, dims, published)
        routed = [s for s in range(last) if s not in linear]
        if not routed:
            refuse_given("no stage routes", n_win=n_win)
        regions = whole_number("n_win", n_win, 7, minimum=1)

        def attention_layer(s: int) -> nn.Module:
            if s in linear:
                return self.factory.build(dims[s], heads[s], self.grids()[s], stage=s, lepe=True)
            if s in routed:
                return RoutedAttention(dims[s], heads[s], regions, ROUTES[s])
            if self.has_stand_in:
                return StandInAttention(dims[s], heads[s], self._stand_in(heads[s]))
            return FullAttention(dims[s], heads[s])

        stem = [*_halve(self.in_chans, dims[0] // 2), nn.GELU(), *_halve(dims[0] // 2, dims[0])]
        self.stages = Stages()
        for s, rates in enumerate(self._drop_path_rates(depths)):
            downsample = nn.Sequential(*(_halve(dims[s - 1], dims[s]) if s else stem))
            blocks = [Block(dims[s], attention_layer(s), mlp_ratio, r, conv_position=True) for r in rates]
            self.stages.append(Stage(downsample, blocks))
        self.norm = nn.BatchNorm2d(dims[-1])
        self._finish(embed_dims=dims, num_heads=heads, mlp_ratio=mlp_ratio, n_win=regions if routed else None)


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"depths": (2, 2, 8, 2)},
    "small": {"depths": (4, 4, 18, 4)},
    "base": {"depths": (4, 4, 18, 4), "embed_dims": (96, 192, 384, 768)},
}
for size, layout in SIZES.items():
    settings = pretrained_cfg("stages.0.downsample.0", pool_size=(7, 7))
    register_variant(__name__, BiFormer, f"lisa_biformer_{size}", settings, **layout)
