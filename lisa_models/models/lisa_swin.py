"""The Swin Transformer (Liu et al., 2021), with timm's state-dict keys."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d, register_notrace_module, trunc_normal_
from torch import Tensor, nn

from lisa_models.layers.options import whole_number
from lisa_models.models.backbone import Pyramid, stage_depths, stage_heads
from lisa_models.models.blocks import (
    Block,
    PatchEmbed,
    Stage,
    Stages,
    from_windows,
    pad_to_multiple,
    padding_to,
    to_windows,
)
from lisa_models.models.build import is_outline, pretrained_cfg, register_variant
from lisa_models.ops.capture import exported_as

PUBLISHED_WINDOW = 7
NORM_EPS = 1e-5

_logger = logging.getLogger(__name__)


@register_notrace_module
class WindowAttention(nn.Module):
    """Swin's softmax attention at any size.

    As published, the map is padded to whole windows before it is shifted, and an axis that fits in one
    window is neither padded nor shifted.
    """

    def __init__(self, dim: int, num_heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.num_heads, self.window, self.shift = num_heads, window, shift
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, num_heads))
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        trunc_normal_(self.relative_position_bias_table, std=0.02)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        height, width = grid
        window = (min(self.window, height), min(self.window, width))
        size = (height + padding_to(height, window[0]), width + padding_to(width, window[1]))
        shift = (self._shift_along(height), self._shift_along(width))
        image = F.pad(x.unflatten(1, grid), (0, 0, 0, size[1] - width, 0, size[0] - height))
        bias = self._relative_bias(window).unsqueeze(0)
        if self.shift > 0:
            image = _rolled(image, (-shift[0], -shift[1]))
            bias = bias + _shift_mask(size, window, shift, x)

        qkv = self.qkv(to_windows(image, window)).unflatten(-1, (3, self.num_heads, -1))
        q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).flatten(2, 3).unbind(0)  # (batch, windows·h, tokens, d)
        bias = bias.expand(qkv.shape[1], -1, -1, -1).flatten(0, 1).unsqueeze(0)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        y = self.proj(y.unflatten(1, (-1, self.num_heads)).transpose(2, 3).flatten(3))

        image = from_windows(y, window, size)
        if self.shift > 0:
            image = _rolled(image, shift)
        return image.narrow(1, 0, height).narrow(2, 0, width).flatten(1, 2)

    def _shift_along(self, side: int) -> int:
        return self.shift * min(1, (side - 1) // self.window)  # no branch for an export to bake in

    def _relative_bias(self, window: tuple[int, int]) -> Tensor:
        """`(h, tokens, tokens)`. A window smaller than the table's reads its middle."""
        table, span = self.relative_position_bias_table, 2 * self.window - 1
        rows = torch.arange(window[0], device=table.device)
        columns = torch.arange(window[1], device=table.device)
        position = (rows[:, None] * span + columns).flatten()
        return table[position[:, None] - position + span * span // 2].permute(2, 0, 1)


def _rolled_by_index(image: Tensor, shift: tuple[int, int]) -> Tensor:
    """The ONNX exporter cannot roll by an amount that depends on the size."""
    for axis, step in enumerate(shift, 1):
        side = image.shape[axis]
        source = torch.arange(side, device=image.device) - step
        source = torch.where(source < 0, source + side, source)
        image = image.index_select(axis, torch.where(source < side, source, source - side))
    return image


@exported_as(_rolled_by_index)
def _rolled(image: Tensor, shift: tuple[int, int]) -> Tensor:
    return image.roll(shift, (1, 2))


def _shift_mask(
    size: tuple[int, int], window: tuple[int, int], shift: tuple[int, int], like: Tensor
) -> Tensor:
    """`(windows, 1, tokens, tokens)`: −100 between tokens that only the wrap-around has put in one window."""
    rows = torch.arange(size[0], device=like.device) >= size[0] - shift[0]
    columns = torch.arange(size[1], device=like.device) >= size[1] - shift[1]
    region = to_windows((2 * rows.long()[:, None] + columns.long())[None, :, :, None], window).transpose(0, 1)
    return (region != region.transpose(2, 3)).to(like.dtype) * -100


@register_notrace_module
class WindowedBlock(Block):
    """Runs a linear attention inside each shifted window.

    Windows at the borders are cut short instead of padded or wrapped, so only real neighbours enter a sum.
    """

    def __init__(self, window: int, shift: int, *args: Any) -> None:
        super().__init__(*args)
        self.window, self.shift = window, shift

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        """The key table belongs to the window, whatever the image's size."""

    def _attend(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        image = x.unflatten(1, grid)
        bands: list[Tensor] = []
        for top, height, window_height in self._runs(grid[0]):
            pieces: list[Tensor] = []
            for left, width, window_width in self._runs(grid[1]):
                window = (window_height, window_width)
                windows = to_windows(image.narrow(1, top, height).narrow(2, left, width), window)
                pieces.append(from_windows(self.attn(windows.flatten(0, 1), window), window, (height, width)))
            bands.append(torch.cat(pieces, dim=2))
        return torch.cat(bands, dim=1).flatten(1, 2)

    def _runs(self, side: int) -> list[tuple[int, int, int]]:
        """An axis as runs of equal windows: (start, length, window)."""
        first = self.shift if side > self.window else 0
        last = (side - first) % self.window
        runs: list[tuple[int, int, int]] = []
        for run in [(0, first, first), (first, side - first - last, self.window), (side - last, last, last)]:
            if run[1] > 0:
                runs.append(run)
        return runs


class PatchMerging(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim, eps=NORM_EPS)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = pad_to_multiple(x, 2).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        x = x.permute(0, 2, 4, 5, 3, 1).flatten(3)  # the published order: column offset, row offset, channel
        return self.reduction(self.norm(x)).permute(0, 3, 1, 2)


class SwinTransformer(Pyramid):
    """`window_size=None` makes the linear stages global, and leaves softmax stages their window of 7."""

    levels_name = "layers"
    classifier_name = "head.fc"

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 6, 2),
        patch_size: int = 4,
        embed_dim: int = 96,
        num_heads: Sequence[int] | None = None,
        mlp_ratio: float = 4.0,
        window_size: int | None = None,
        **shared: Any,
    ) -> None:
        depths = stage_depths(depths)
        dims = [whole_number("embed_dim", embed_dim, 96, minimum=1) * 2**s for s in range(len(depths))]
        patch_size = whole_number("patch_size", patch_size, 4, minimum=1)
        super().__init__(depths, dims, patch_size, **shared)
        heads = stage_heads(num_heads, dims, [max(1, dim // 32) for dim in dims])
        window = whole_number("window_size", window_size, PUBLISHED_WINDOW, minimum=1)
        if self.has_stand_in:
            self.factory.build(32, 1, (1, 1), device="meta")  # checks and records the options
        if self.has_stand_in and not is_outline():
            _logger.warning(
                "attention=%r replaces nothing in Swin, whose windows cost linear time already, so this is "
                "softmax Swin. linear_stages=[0, 1, 2, 3] makes those stages global, with no bias tables",
                self.factory.name,
            )

        def block(s: int, index: int, drop_path: float) -> Block:
            shift = window // 2 if index % 2 else 0
            rest = (mlp_ratio, drop_path, NORM_EPS)
            if s not in self.linear_stages:
                return Block(dims[s], WindowAttention(dims[s], heads[s], window, shift), *rest)
            if window_size is None:
                return Block(dims[s], self.factory.build(dims[s], heads[s], self.grids()[s], stage=s), *rest)
            attn = self.factory.build(dims[s], heads[s], (window, window), stage=s)
            return WindowedBlock(window, shift, dims[s], attn, *rest)

        self.patch_embed = PatchEmbed(self.in_chans, dims[0], patch_size, pad=True)
        self.layers = Stages()
        for s, rates in enumerate(self._drop_path_rates(depths)):
            downsample = PatchMerging(dims[s - 1]) if s else nn.Identity()
            self.layers.append(Stage(downsample, [block(s, index, rate) for index, rate in enumerate(rates)]))
        self.norm = LayerNorm2d(dims[-1], eps=NORM_EPS)
        self._finish(
            patch_size=patch_size,
            embed_dim=embed_dim,
            num_heads=heads,
            mlp_ratio=mlp_ratio,
            window_size=window_size,
        )

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        return self.layers.run(self.patch_embed(images), take, count)


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"depths": (2, 2, 6, 2)},
    "small": {"depths": (2, 2, 18, 2)},
    "base": {"depths": (2, 2, 18, 2), "embed_dim": 128},
}
for size, layout in SIZES.items():
    settings = pretrained_cfg("patch_embed.proj", classifier="head.fc", pool_size=(7, 7))
    register_variant(__name__, SwinTransformer, f"lisa_swin_{size}", settings, **layout)
