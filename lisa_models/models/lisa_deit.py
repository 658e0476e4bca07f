"""DeiT (Touvron et al., 2021), and the same network for ViTs that are converted to LiSA."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import to_2tuple, trunc_normal_
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import choice, flag, number, whole_number
from lisa_models.layers.position import resize_table
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.models.backbone import Backbone, ImageSize
from lisa_models.models.blocks import Block, PatchEmbed, to_tokens
from lisa_models.models.build import build, pretrained_cfg
from lisa_models.models.layout import drop_path_rates
from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.precision import widened


class VisionTransformer(Backbone):
    """A plain ViT with timm's option names and state-dict keys.

    `pos_embed_resize` says how the position table meets another grid: `"bicubic"` as in transformers,
    `"bicubic_antialias"` as in timm, or `"bilinear"`. `pos_embed_grid` gives that table a grid of its own,
    whatever `img_size` is, so that a converted model keeps all the detail of its teacher's.
    """

    levels_name = "blocks"

    def __init__(
        self,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str | None = None,
        patch_size: int = 16,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 3,
        mlp_ratio: float = 4.0,
        init_values: float | None = None,
        class_token: bool = True,
        reg_tokens: int = 0,
        no_embed_class: bool = False,
        fc_norm: bool | None = None,
        norm_eps: float = 1e-6,
        pos_embed_resize: str | None = None,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        attention: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        pos_embed_grid: ImageSize | None = None,
        **attention_options: Any,
    ) -> None:
        factory = AttentionFactory(attention, attention_options)
        depth = whole_number("depth", depth, 12, minimum=1)
        embed_dim = whole_number("embed_dim", embed_dim, 192, minimum=1)
        patch_size = whole_number("patch_size", patch_size, 16, minimum=1)
        if embed_dim % whole_number("num_heads", num_heads, 3, minimum=1):
            raise ValueError(f"num_heads must divide embed_dim={embed_dim}, got {num_heads}")
        reg_tokens = whole_number("reg_tokens", reg_tokens, 0, minimum=0)
        class_token = flag("class_token", class_token, True)
        no_embed_class = flag("no_embed_class", no_embed_class, False)
        # timm's rule: pooling over patches comes before the final norm.
        pools_patches = global_pool in ("avg", "max", "avgmax") or (global_pool is None and not class_token)
        fc_norm = flag("fc_norm", fc_norm, pools_patches)
        if fc_norm and global_pool == "token_avg":
            raise ValueError("global_pool='token_avg' pools normalised tokens, so it needs fc_norm=False")
        norm_eps = number("norm_eps", norm_eps, 1e-6, 0, 1)
        init_values = None if init_values is None else number("init_values", init_values, 0, 0, math.inf)
        super().__init__([embed_dim] * depth, [patch_size] * depth, img_size, in_chans)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.patch_size, self.embed_dim = patch_size, embed_dim
        self.output_fmt = "NLC"
        self.has_cls_token = class_token
        self.num_prefix_tokens = self.has_cls_token + reg_tokens
        self.num_prefix_rows = 0 if no_embed_class else self.num_prefix_tokens
        grid = self.grids()[0]
        own_grid = None if pos_embed_grid is None else _checked_grid(pos_embed_grid)
        self.table_grid = own_grid or grid
        self.pos_embed_resize = choice(
            "pos_embed_resize", pos_embed_resize, ("bicubic", "bicubic_antialias", "bilinear")
        )

        def tokens(count: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(1, count, embed_dim, **place))

        def attention_layer() -> nn.Module:
            if factory.is_softmax:
                return SoftmaxAttention(embed_dim, num_heads, **place)
            return factory.build(embed_dim, num_heads, grid, self.num_prefix_tokens, **place)

        self.cls_token = tokens(1) if class_token else None
        self.reg_token = tokens(reg_tokens) if reg_tokens else None
        self.pos_embed = tokens(self.num_prefix_rows + math.prod(self.table_grid))
        self.patch_embed = PatchEmbed(in_chans, embed_dim, patch_size, norm=False, **place)
        self.blocks = nn.ModuleList(
            Block(embed_dim, attention_layer(), mlp_ratio, rate, norm_eps, init_values, **place)
            for rate in drop_path_rates(drop_path_rate, [depth])[0]
        )
        norm = nn.LayerNorm(embed_dim, eps=norm_eps, **place)
        self.norm = nn.Identity() if fc_norm else norm
        self.fc_norm = norm if fc_norm else nn.Identity()
        self.reset_parameters()
        self._finish(
            num_classes,
            global_pool,
            drop_rate,
            patch_size=patch_size,
            embed_dim=embed_dim,
            depth=depth,
            num_heads=num_heads,
            mlp_ratio=mlp_ratio,
            init_values=init_values,
            class_token=class_token,
            reg_tokens=reg_tokens,
            no_embed_class=no_embed_class,
            fc_norm=fc_norm,
            norm_eps=norm_eps,
            pos_embed_resize=self.pos_embed_resize,
            pos_embed_grid=own_grid,
            drop_path_rate=drop_path_rate,
            **factory.options,
        )

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            trunc_normal_(parameter, std=0.02)

    def embed(self, images: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The first block's input: tokens `(batch, n, C)` and their grid."""
        patches = self.patch_embed(images)
        grid = (patches.shape[2], patches.shape[3])
        x = to_tokens(patches)
        positions = self.resized_positions(self.pos_embed, self.table_grid, grid)
        if self.num_prefix_rows == 0:
            x = x + positions
        if self.reg_token is not None:
            x = torch.cat([self.reg_token.expand(x.shape[0], -1, -1), x], dim=1)
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1)
        return (x + positions if self.num_prefix_rows > 0 else x), grid

    def resized_positions(self, table: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
        return _resize_flat_table(table, old, new, self.num_prefix_rows, self.pos_embed_resize)

    def set_input_size(self, img_size: ImageSize | None = None) -> None:
        super().set_input_size(img_size)
        if self._options["pos_embed_grid"] is None and self.grids()[0] != self.table_grid:
            table = self.resized_positions(self.pos_embed.detach(), self.table_grid, self.grids()[0])
            self.pos_embed = nn.Parameter(table, requires_grad=self.pos_embed.requires_grad)
            self.table_grid = self.grids()[0]

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        x, grid = self.embed(images)
        taken: dict[int, Tensor] = {}
        for index, block in enumerate(self.blocks):
            if index < count:
                x = block(x, grid)
                if index in take:
                    taken[index] = x
        return x, taken

    def _after_pool(self, x: Tensor) -> Tensor:
        return self.fc_norm(x)

    def _remove_head(self) -> None:
        self.is_pruned |= isinstance(self.fc_norm, nn.LayerNorm)
        self.fc_norm = nn.Identity().train(self.training)
        super()._remove_head()


def _checked_grid(grid: ImageSize) -> tuple[int, int]:
    sides = to_2tuple(grid)
    if len(sides) != 2:
        raise ValueError(f"pos_embed_grid must be one number or (rows, columns), got {grid!r}")
    rows, columns = (whole_number("pos_embed_grid", side, 0, minimum=1) for side in sides)
    return rows, columns


@torch.fx.wrap
def _resize_flat_table(
    table: Tensor, old: tuple[int, int], new: tuple[int, int], prefix: int, mode: str
) -> Tensor:
    """A `(1, prefix + H·W, C)` table at another grid."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test
        # An export would bake in the shortcut.
        if not is_traced_or_exported() and old[0] == new[0] and old[1] == new[1]:
            return table
    cells = table[0, prefix:].unflatten(0, old)
    if mode == "bilinear":
        cells = resize_table(cells, new)
    else:
        cells = _resize_bicubic(cells, new, mode == "bicubic_antialias")
    return torch.cat([table[:, :prefix], cells.flatten(0, 1).unsqueeze(0).to(table.dtype)], dim=1)


def _resize_bicubic(cells: Tensor, new: tuple[int, int], antialias: bool) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        # As transformers rounds it: twelve blocks can magnify a last bit past 1e-4.
        if cells.is_cpu and not (is_traced_or_exported() or torch.compiler.is_compiling()):
            image = widened(cells)[None].permute(0, 3, 1, 2)
            return F.interpolate(image, new, mode="bicubic", antialias=antialias)[0].permute(1, 2, 0)
    # Matrix products, because a GPU has no deterministic backward pass for bicubic interpolation.
    rows = _bicubic_weights(cells, cells.shape[0], new[0], antialias)
    columns = _bicubic_weights(cells, cells.shape[1], new[1], antialias)
    return torch.einsum("yh,hxc->yxc", rows, torch.einsum("xw,hwc->hxc", columns, cells))


def _bicubic_weights(like: Tensor, old: int, new: int, antialias: bool) -> Tensor:
    """The `(new, old)` matrix that resizes one axis."""
    identity = torch.eye(old, device=like.device)[None, None]
    weights = F.interpolate(
        identity, size=(new, old), mode="bicubic", align_corners=False, antialias=antialias
    )
    return weights[0, 0].to(like.dtype)


_SIZES = {
    "tiny": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}

default_cfgs = generate_default_cfgs(
    {
        **{f"lisa_deit_{size}": pretrained_cfg("patch_embed.proj") for size in ("tiny", "small", "base")},
        "lisa_deit_tiny_384": pretrained_cfg("patch_embed.proj", side=384),
        **{f"lisa_vit_{size}": pretrained_cfg("patch_embed.proj") for size in _SIZES},
    }
)


@register_model
def lisa_deit_tiny(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_deit_tiny", pretrained, kwargs, **_SIZES["tiny"])


@register_model
def lisa_deit_tiny_384(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_deit_tiny_384", pretrained, kwargs, img_size=384, **_SIZES["tiny"])


@register_model
def lisa_deit_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_deit_small", pretrained, kwargs, **_SIZES["small"])


@register_model
def lisa_deit_base(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_deit_base", pretrained, kwargs, **_SIZES["base"])


@register_model
def lisa_vit_tiny(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_vit_tiny", pretrained, kwargs, **_SIZES["tiny"])


@register_model
def lisa_vit_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_vit_small", pretrained, kwargs, **_SIZES["small"])


@register_model
def lisa_vit_base(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_vit_base", pretrained, kwargs, **_SIZES["base"])


@register_model
def lisa_vit_large(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(VisionTransformer, "lisa_vit_large", pretrained, kwargs, **_SIZES["large"])
