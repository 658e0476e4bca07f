"""FLatten's focused linear attention (Han et al., ICCV 2023): LiSA's one-hop baseline."""

from typing import Any

from torch import Tensor

from lisa_models.layers.factors import Factors
from lisa_models.layers.focused import FocusedLayer
from lisa_models.ops.capture import exported_as
from lisa_models.ops.lisa import export_forms
from lisa_models.ops.lisa.operands import EPSILON, Grid, as_plane
from lisa_models.ops.lisa.portable import depthwise_conv, merge_heads, stochastic_factors


class FLattenAttention(FocusedLayer):
    """One step of linear attention on focused features, plus a depthwise convolution of the values."""

    def forward(self, x: Tensor, grid: Grid | None = None, mask: Tensor | None = None) -> Tensor:
        sides = self._checked_grid(x, grid, mask)
        q, k, merged_v = self._features(x, sides, mask)
        q, k, v, plane = self._heads(q), self._heads(k), self._heads(merged_v), as_plane(sides)
        if mask is not None:  # so that means are over the real tokens
            k = k / mask.to(k.dtype).mean(1).clamp_min(1e-12)[:, None, None, None]
        y = merge_heads(_linear_attention(q, k, v, plane, self.num_prefix_tokens))

        weight, bias = self._conv_parameters()
        if weight is None:
            y = self._add_called_convolution(y, merged_v, sides)
        else:
            y = y + depthwise_conv(merged_v, weight, bias, plane, self.num_prefix_tokens)
        return self._output(y, mask)

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        q, k, v = map(self._heads, self._features(x, grid, None))
        left, right = stochastic_factors(q, k, EPSILON * x.shape[1])  # FLatten adds its ε to a mean
        return Factors(left, right, v)

    def extra_products(self, x: Tensor, grid: Grid | None = None, mask: Tensor | None = None) -> int:
        return x.numel()  # the normaliser


@exported_as(export_forms.linear_attention)
def _linear_attention(
    q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int], prefix: int, epsilon: float = EPSILON
) -> Tensor:
    # Means, not sums: 1/√n on each factor keeps the product inside fp16's range.
    root = v.shape[2] ** -0.5
    summary = (k * root).to(v.dtype).transpose(-1, -2) @ (v * root)
    normaliser = (q * k.mean(-2, keepdim=True)).sum(-1, keepdim=True) + epsilon
    return (q / normaliser).to(v.dtype) @ summary


class LinearAttention(FLattenAttention):
    """Plain linear attention: FLatten without its focusing, convolution and key table."""

    option_names = ("feature_map", "qkv_bias", "qk_norm", "proj_drop")

    def __init__(self, *layout: Any, **options: Any) -> None:
        without: dict[str, Any] = {"focus_power": 1, "dwc_kernel_size": 0, "use_key_pos": False}
        super().__init__(*layout, **options, **without)  # type: ignore[misc]
