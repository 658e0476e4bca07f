"""The transformer block and the pyramid stage that every family is made of, and their reshapings.

Blocks work on tokens `(batch, n, C)` and their grid; stages take and return maps `(batch, C, H, W)`.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath, LayerNorm2d, LayerScale, Mlp, register_notrace_function
from timm.models import checkpoint
from torch import Tensor, nn

from lisa_models.layers.options import number
from lisa_models.layers.position import remembered, resampled
from lisa_models.ops.capture import is_traced_or_exported, replaced_by


@register_notrace_function
def to_tokens(x: Tensor) -> Tensor:
    # Not flatten(2) and then transpose: for a single image, that gives the gradient strides which PyTorch's
    # BatchNorm misreads on a CPU, without an error.
    return x.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


@register_notrace_function
def to_map(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """A channels-last view of the tokens, so that no copy is made between stages."""
    return x.reshape(x.shape[0], grid[0], grid[1], x.shape[2]).permute(0, 3, 1, 2)


@register_notrace_function
def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """A map with zeros added at its right and bottom."""
    return F.pad(x, (0, padding_to(x.shape[3], multiple), 0, padding_to(x.shape[2], multiple)))


def padding_to(side: int, multiple: int) -> int:
    return (side + multiple - 1) // multiple * multiple - side


def to_windows(x: Tensor, window: tuple[int, int]) -> Tensor:
    """`(batch, H, W, C)` to `(batch, windows, tokens, C)`. The window must divide the image."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window[0], window[0], width // window[1], window[1], channels)
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def from_windows(x: Tensor, window: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """The inverse of `to_windows`, for an image of `size`."""
    x = x.reshape(-1, size[0] // window[0], size[1] // window[1], window[0], window[1], x.shape[-1])
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _recall(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    if tuple(old) == tuple(new):
        return table
    return remembered(table, (old, new, prefix, mode), lambda table: _resize(table, old, new, prefix, mode))


@replaced_by(_recall, when=lambda *_: not is_traced_or_exported())  # which would bake in the shortcut
def resize_flat_table(
    table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str
) -> Tensor:
    """A `(1, prefix + H·W, C)` table at another grid."""
    return _resize(table, old, new, prefix, mode)


def _resize(table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str) -> Tensor:
    cells = resampled(table[0, prefix:].unflatten(0, old), new, mode)
    return torch.cat([table[:, :prefix], cells.flatten(0, 1).unsqueeze(0).to(table.dtype)], dim=1)


class PatchEmbed(nn.Module):
    """One token for each whole patch. With `pad`, a partial patch at the border is filled with zeros."""

    def __init__(
        self, in_chans: int, dim: int, patch_size: int, norm: bool = True, pad: bool = False
    ) -> None:
        super().__init__()
        self.patch_size, self.pad = (patch_size, patch_size), pad
        self.proj = nn.Conv2d(in_chans, dim, patch_size, stride=patch_size)
        self.norm = LayerNorm2d(dim, eps=1e-5) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(pad_to_multiple(x, self.patch_size[0]) if self.pad else x))

    def set_input_size(self, img_size: tuple[int, int], grid: tuple[int, int]) -> None:
        """For code that reads these from timm's ViTs. Any size is taken all the same."""
        self.img_size, self.grid_size, self.num_patches = img_size, grid, grid[0] * grid[1]


class Block(nn.Module):
    """Pre-norm attention and MLP. `conv_position` adds BiFormer's depthwise convolution ahead of them."""

    def __init__(
        self,
        dim: int,
        attn: nn.Module,
        mlp_ratio: float,
        drop_path: float,
        norm_eps: float = 1e-6,
        init_values: float | None = None,
        conv_position: bool = False,
        act_layer: type[nn.Module] = nn.GELU,
    ) -> None:
        super().__init__()
        hidden = max(1, int(dim * number("mlp_ratio", mlp_ratio, 4, 0.1, 64)))
        self.grad_checkpointing = False
        self.pos_embed = nn.Conv2d(dim, dim, 3, padding=1, groups=dim) if conv_position else None
        self.norm1 = nn.LayerNorm(dim, eps=norm_eps)
        self.attn = attn
        self.ls1 = LayerScale(dim, init_values) if init_values else nn.Identity()
        self.norm2 = nn.LayerNorm(dim, eps=norm_eps)
        self.mlp = Mlp(dim, hidden, act_layer=act_layer)
        self.ls2 = LayerScale(dim, init_values) if init_values else nn.Identity()
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        if self.grad_checkpointing and not torch.jit.is_scripting():
            return checkpoint(self._residuals, x, grid)
        return self._residuals(x, grid)

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        if resize := getattr(self.attn, "set_grid_size", None):
            resize(grid)

    def add_position(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        if self.pos_embed is not None:
            x = x + to_tokens(self.pos_embed(to_map(x, grid)))
        return x

    def add_attention(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        x = self.add_position(x, grid)
        return x + self.drop_path(self.ls1(self._attend(self.norm1(x), grid)))

    def add_mlp(self, x: Tensor) -> Tensor:
        return x + self.drop_path(self.ls2(self.mlp(self.norm2(x))))

    def _residuals(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.add_mlp(self.add_attention(x, grid))

    def _attend(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.attn(x, grid)


class Stage(nn.Module):
    """One level of a pyramid: downsample, then blocks."""

    def __init__(self, downsample: nn.Module, blocks: Iterable[Block]) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks: Any = nn.ModuleList(blocks)

    def forward(self, x: Tensor) -> Tensor:
        tokens, grid = self.embed(x)
        return to_map(self._run_blocks(tokens, grid), grid)

    def embed(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The first block's input: tokens and their grid."""
        x = self.downsample(x)
        return to_tokens(x), (x.shape[2], x.shape[3])

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        for block in self.blocks:
            block.set_grid_size(grid)

    def _run_blocks(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        for block in self.blocks:
            x = block(x, grid)
        return x


class Stages(nn.Sequential):
    """Holds the loop over stages, because each family's checkpoints give this container its own name."""

    def run(self, x: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        taken: dict[int, Tensor] = {}
        for index, stage in enumerate(self):
            if index < count:
                x = stage(x)
                if index in take:
                    taken[index] = x
        return x, taken
