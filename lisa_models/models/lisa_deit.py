"""DeiT (Touvron et al., 2021), and the same network for published ViTs and those converted to LiSA."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from timm.layers import AttentionPoolLatent, get_act_layer, trunc_normal_
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import choice, flag, number, whole_number
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.models.backbone import Backbone, ImageSize, checked_sides, pool
from lisa_models.models.blocks import Block, PatchEmbed, resize_flat_table, to_tokens
from lisa_models.models.build import pretrained_cfg, register_variant

torch.fx.wrap("resize_flat_table")  # each is traced as one call, so that an FX graph takes any size
torch.fx.wrap("pool")


class VisionTransformer(Backbone):
    """A plain ViT with timm's option names and state-dict keys.

    `pos_embed_resize` says how the position table meets another grid: `"bicubic"` as in transformers,
    `"bicubic_antialias"` as in timm, or `"bilinear"`. `pos_embed_grid` gives that table a grid of its own,
    whatever `img_size` is, so that a converted model keeps all the detail of its teacher's.
    `blocks` lists those that get `attention`; the others keep softmax.
    """

    levels_name = "blocks"

    def __init__(
        self,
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
        pos_embed_grid: ImageSize | None = None,
        blocks: Sequence[int] | None = None,
        act_layer: str | None = None,
        dynamic_img_size: bool | None = None,
        dynamic_img_pad: bool = False,
        **shared: Any,
    ) -> None:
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
        act_layer = choice("act_layer", act_layer, ("gelu", "gelu_tanh"))
        flag("dynamic_img_size", dynamic_img_size, True)  # timm's ViT needs it; ours takes any size anyway
        pads = flag("dynamic_img_pad", dynamic_img_pad, False)
        super().__init__([embed_dim] * depth, [patch_size] * depth, pads, global_pool=global_pool, **shared)
        self.patch_size, self.embed_dim, self.num_heads = patch_size, embed_dim, num_heads
        self.output_fmt = "NLC"
        self.has_cls_token = class_token
        self.num_prefix_tokens = self.has_cls_token + reg_tokens
        self.num_prefix_rows = 0 if no_embed_class else self.num_prefix_tokens
        grid = self._whole_patches()
        own_grid = None if pos_embed_grid is None else checked_sides("pos_embed_grid", pos_embed_grid, 1)
        self.table_grid = own_grid or grid
        self.pos_embed_resize = choice(
            "pos_embed_resize", pos_embed_resize, ("bicubic", "bicubic_antialias", "bilinear")
        )
        chosen = _chosen_blocks(self.factory, blocks, depth)
        activation: Any = get_act_layer(act_layer)

        def tokens(count: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(1, count, embed_dim))

        def block(index: int, drop_path: float) -> Block:
            attn = self._attention_layer(self.factory, chosen is None or index in chosen)
            return Block(embed_dim, attn, mlp_ratio, drop_path, norm_eps, init_values, act_layer=activation)

        self.cls_token = tokens(1) if class_token else None
        self.reg_token = tokens(reg_tokens) if reg_tokens else None
        self.pos_embed = tokens(self.num_prefix_rows + math.prod(self.table_grid))
        self.patch_embed = PatchEmbed(self.in_chans, embed_dim, patch_size, norm=False, pad=pads)
        self.patch_embed.set_input_size(self.img_size, grid)
        (rates,) = self._drop_path_rates([depth])
        self.blocks: Any = nn.ModuleList(block(index, rate) for index, rate in enumerate(rates))
        norm = nn.LayerNorm(embed_dim, eps=norm_eps)
        self.norm = nn.Identity() if fc_norm else norm
        self.fc_norm = norm if fc_norm else nn.Identity()
        self.attn_pool = None
        if global_pool == "map":
            self.attn_pool = AttentionPoolLatent(
                embed_dim,
                num_heads=num_heads,
                mlp_ratio=mlp_ratio,
                norm_layer=partial(nn.LayerNorm, eps=norm_eps),  # type: ignore[arg-type]
                act_layer=activation,
            )
        self.reset_parameters()
        self._finish(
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
            act_layer=act_layer,
            dynamic_img_pad=pads,
            blocks=chosen,
        )

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            trunc_normal_(parameter, std=0.02)
        if self.attn_pool is not None:
            self.attn_pool.init_weights()

    def set_attention(self, attention: str, blocks: Sequence[int] | None = None, **options: Any) -> None:
        """Give `blocks` another attention and the rest softmax. Every block keeps its `qkv` and `proj`."""
        factory = AttentionFactory(attention, options)
        if factory.is_softmax and blocks is not None:
            raise InputError(
                "to return some blocks to softmax, name the attention and the blocks that keep it"
            )
        chosen, like = _chosen_blocks(factory, blocks, len(self.blocks)), self.pos_embed
        if like.is_meta and hasattr(self, "_hf_hook"):
            raise InputError("this model is offloaded; change its attention first, and then offload")
        place = {"device": like.device, "dtype": like.dtype}
        layers = [
            self._attention_layer(factory, chosen is None or i in chosen, **place)
            for i in range(len(self.blocks))
        ]
        for layer in (*layers, *(block.attn for block in self.blocks)):
            widths = [getattr(getattr(layer, name, None), "out_features", None) for name in ("qkv", "proj")]
            if widths != [3 * self.embed_dim, self.embed_dim]:
                raise InputError(
                    f"{type(layer).__name__} lacks timm's qkv and proj, so their weights would be lost; "
                    "give it `qkv = nn.Linear(dim, 3 * dim)` and `proj = nn.Linear(dim, dim)`"
                )
        if _qkv_biases(layers) != _qkv_biases(block.attn for block in self.blocks):
            raise InputError("every block keeps its qkv, so qkv_bias must stay as the model was built")
        for block, layer in zip(self.blocks, layers, strict=True):
            layer.train(block.attn.training)
            layer.qkv, layer.proj = block.attn.qkv, block.attn.proj
            block.attn = layer
        self.factory = factory
        self._record(blocks=chosen)

    def get_intermediate_layers(
        self,
        x: Tensor,
        n: int | Sequence[int] = 1,
        reshape: bool = False,
        return_prefix_tokens: bool = False,
        norm: bool = False,
    ) -> list[Any]:
        """The last `n` blocks' patches, or those blocks', under the name and defaults of timm and DINO."""
        return self.forward_intermediates(
            x,
            n if isinstance(n, int) else list(n),
            norm,
            output_fmt="NCHW" if reshape else "NLC",
            intermediates_only=True,
            return_prefix_tokens=return_prefix_tokens,
        )

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if self.global_pool != "map":  # unused parameters stop DDP
            self.attn_pool = None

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
        return resize_flat_table(table, old, new, self.num_prefix_rows, self.pos_embed_resize)

    def set_input_size(self, img_size: ImageSize | None = None) -> None:
        super().set_input_size(img_size)
        grid = self._whole_patches()
        self.patch_embed.set_input_size(self.img_size, grid)
        if self._options["pos_embed_grid"] is None and grid != self.table_grid:
            table = self.resized_positions(self.pos_embed.detach(), self.table_grid, grid)
            self.pos_embed = nn.Parameter(table, requires_grad=self.pos_embed.requires_grad)
            self.table_grid = grid

    def _run_levels(self, images: Tensor, take: list[int], count: int) -> tuple[Tensor, dict[int, Tensor]]:
        x, grid = self.embed(images)
        taken: dict[int, Tensor] = {}
        for index, block in enumerate(self.blocks):
            if index < count:
                x = block(x, grid)
                if index in take:
                    taken[index] = x
        return x, taken

    def _whole_patches(self) -> tuple[int, int]:
        """timm's grid for the position table, which leaves out a partial patch even if it is padded."""
        return max(1, self.img_size[0] // self.patch_size), max(1, self.img_size[1] // self.patch_size)

    def _attention_layer(self, factory: AttentionFactory, is_chosen: bool, **place: Any) -> nn.Module:
        if factory.is_softmax or not is_chosen:
            return SoftmaxAttention(self.embed_dim, self.num_heads, **place)
        return factory.build(self.embed_dim, self.num_heads, self.grids()[0], self.num_prefix_tokens, **place)

    def _pool_choices(self) -> tuple[str, ...]:
        is_possible = {
            "token_avg": not isinstance(self.fc_norm, nn.LayerNorm),
            "map": self.attn_pool is not None,
        }
        return tuple(name for name in (*super()._pool_choices(), "map") if is_possible.get(name, True))

    def _pooled(self, x: Tensor) -> Tensor:
        if self.attn_pool is not None:
            return self.fc_norm(self.attn_pool(x[:, self.num_prefix_tokens :]))
        return self.fc_norm(pool(x, self.global_pool, self.num_prefix_tokens))

    def _remove_head(self) -> None:
        self.is_pruned |= isinstance(self.fc_norm, nn.LayerNorm)
        self.fc_norm = nn.Identity().train(self.training)
        if self.attn_pool is not None:
            self.global_pool = "avg"
        super()._remove_head()


def _qkv_biases(layers: Iterable[Any]) -> list[bool]:
    return [getattr(layer.qkv, "bias", None) is not None for layer in layers]


def _chosen_blocks(factory: AttentionFactory, blocks: Any, depth: int) -> Sequence[int] | None:
    """Those that the factory fills, or `None` where all blocks are alike."""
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


SIZES = {
    "tiny": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}

_register = partial(register_variant, __name__, VisionTransformer)
_register("lisa_deit_tiny_384", pretrained_cfg("patch_embed.proj", side=384), img_size=384, **SIZES["tiny"])
for size in ("tiny", "small", "base"):
    _register(f"lisa_deit_{size}", pretrained_cfg("patch_embed.proj"), **SIZES[size])
for size in SIZES:
    _register(f"lisa_vit_{size}", pretrained_cfg("patch_embed.proj"), **SIZES[size])


# Published ViTs, under landmark attention. `pretrained=True` loads each publisher's own weights. The position
# table keeps its published grid, and a final norm stays ahead of any other pooling.
_SHARED = {"attention": "landmark", "fc_norm": False, "pos_embed_resize": "bicubic"}
_DINOV2 = _SHARED | {"patch_size": 14, "init_values": 1.0, "pos_embed_grid": 37}
_REGISTERS = _DINOV2 | {"reg_tokens": 4, "no_embed_class": True, "pos_embed_resize": "bicubic_antialias"}
_VIT = _SHARED | {"norm_eps": 1e-12, "pos_embed_grid": 14}
_SIGLIP = _SHARED | {
    "class_token": False,
    "global_pool": "map",
    "act_layer": "gelu_tanh",
    "pos_embed_grid": 14,
}
_SQUASHED: dict[str, Any] = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0, "crop_mode": "squash"}


def _register_published(
    name: str, repository: str, variant: dict[str, Any], num_classes: int = 0, **fields: Any
) -> None:
    fields |= {"hf_hub_id": repository, "origin_url": f"https://huggingface.co/{repository}"}
    settings = pretrained_cfg("patch_embed.proj", num_classes=num_classes, **fields)
    _register(name, settings, **SIZES[name.split("_")[2]], **variant)


for size in ("small", "base", "large"):
    _register_published(f"lisa_vit_{size}_patch14_dinov2", f"facebook/dinov2-{size}", _DINOV2)
    _register_published(
        f"lisa_vit_{size}_patch14_reg4_dinov2", f"facebook/dinov2-with-registers-{size}", _REGISTERS
    )
_register_published(
    "lisa_vit_base_patch16_224",
    "google/vit-base-patch16-224",
    _VIT,
    1000,
    interpolation="bilinear",
    **_SQUASHED,
)
_register_published("lisa_vit_base_patch16_siglip", "google/siglip-base-patch16-224", _SIGLIP, **_SQUASHED)
