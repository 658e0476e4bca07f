"""Castling-ViT's linear-angular attention (You et al., CVPR 2023), and its kernel under LiSA's walk."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.base import AttentionLayer
from lisa_models.layers.factors import Factors, walk_factors
from lisa_models.layers.hops import HOP_OPTIONS, HopMixer
from lisa_models.ops.capture import exported_as
from lisa_models.ops.lisa import export_forms
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.lisa.portable import merge_heads, split_heads
from lisa_models.ops.precision import widened

CONV_TAPS = 9


class AngularAttention(AttentionLayer):
    """The released module, without its optional sparse branch. It is not a transition matrix."""

    def __init__(
        self, dim: int, num_heads: int, grid_size: tuple[int, int], num_prefix_tokens: int = 0
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        # One filter per head, which runs along the flattened tokens.
        self.dconv = nn.Conv2d(
            num_heads, num_heads, (CONV_TAPS, 1), padding=(CONV_TAPS // 2, 0), groups=num_heads, bias=False
        )

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = split_heads(self.qkv(x), 3 * self.num_heads).chunk(3, dim=1)
        return self.proj(merge_heads(self._propagate(q, k, v, grid) + self.dconv(v)))

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        return _angular_attention(q, k, v, grid, self.num_prefix_tokens)


class LiSAAngularAttention(AngularAttention, HopMixer):
    """Walks on the positive kernel ψ(q)·ψ(k) = 1/2 + q̂·k̂/π. The gate and Yl read the raw q and k."""

    option_names = HOP_OPTIONS

    def __init__(self, *layout: Any, **hop_options: Any) -> None:
        super().__init__(*layout)
        self.options |= self.init_hops(self.dim // self.num_heads, **hop_options)

    def start_from_softmax(self) -> None:
        super().start_from_softmax()
        self.favour_one_hop()

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        q, k, v = split_heads(self.qkv(x), 3 * self.num_heads).chunk(3, dim=1)
        left, keys = _normalised_kernel(q, k)
        return walk_factors(self, q, k, v, left, keys.mT / k.shape[2], grid)

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        left, keys = _normalised_kernel(q, k)
        right, root = _averaging_factor(keys, grid, self.num_prefix_tokens)
        return self.mix(q, k, v, left, right, grid, self.num_prefix_tokens, root)


@exported_as(export_forms.angular_attention)
def _angular_attention(q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int], prefix: int) -> Tensor:
    # The result is scaled to unit length, so the sum over tokens can be a mean, which fp16 can hold.
    root = v.shape[2] ** -0.5
    summary = (_unit(k) * root).to(v.dtype).transpose(2, 3) @ (v * root)
    return _unit(widened(v) * (0.5 / v.shape[2]) + _unit(q).to(v.dtype) @ summary / math.pi).to(v.dtype)


@exported_as(export_forms.averaging_factor)
def _averaging_factor(keys: Tensor, grid: tuple[int, int], prefix: int) -> tuple[Tensor, Tensor | None]:
    """`right` and `root`, as `mix` takes them."""
    return keys.transpose(2, 3) / keys.shape[2], None


def _normalised_kernel(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """ψ(q) over the mean of its row, and ψ(k)."""
    queries, keys = _psi(q), _psi(k)
    return queries / (queries * keys.mean(2, keepdim=True)).sum(-1, keepdim=True), keys  # above 0.18, so no ε


@exported_as(export_forms.unit)
def _unit(x: Tensor) -> Tensor:
    return F.normalize(widened(x), dim=-1)


def _psi(x: Tensor) -> Tensor:
    """[1/√2 ; x̂/√π]."""
    return F.pad(_unit(x) / math.sqrt(math.pi), (1, 0), value=math.sqrt(0.5))
