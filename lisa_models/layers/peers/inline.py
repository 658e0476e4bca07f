"""InLine attention (Han et al., NeurIPS 2024): rows normalised by subtraction, and a predicted filter."""

import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.peers.parts import Peer, mean_outer_product, read
from lisa_models.ops.capture import is_traced_or_exported, replaced_by
from lisa_models.ops.lisa.operands import check_grid


class InLineAttention(Peer):
    """Token i gives token j the weight (1 + qᵢ · (kⱼ − mean k) / √d) / n. The feature map is the identity."""

    def __init__(
        self, dim: int, num_heads: int, grid_size: tuple[int, int] | None = None, num_prefix_tokens: int = 0
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        self.filter_in = nn.Conv1d(dim, dim, 1, groups=num_heads)
        self.filter_out = nn.Conv1d(dim, 9 * dim, 1, groups=num_heads)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        qkv = self.qkv(x)
        q, k, v = qkv.chunk(3, dim=-1)
        mean_k, mean_v = qkv[..., self.dim :].mean(1, keepdim=True).chunk(2, dim=-1)
        covariance = mean_outer_product(self._heads(k), self._heads(v))
        covariance = covariance - mean_outer_product(self._heads(mean_k), self._heads(mean_v))
        filters = self.filter_out(F.gelu(self.filter_in(x.mean(1).unsqueeze(-1))))
        local = self._tokens(_filtered(v[:, self.num_prefix_tokens :].unflatten(1, grid), filters))
        y = self._heads(local + mean_v) + read(self._heads(q), covariance * covariance.shape[-1] ** -0.5)
        return self.proj(y.flatten(2))

    def start_from_softmax(self) -> None:
        for parameter in self.filter_out.parameters():
            nn.init.zeros_(parameter)


def _filtered_by_taps(cells: Tensor, filters: Tensor) -> Tensor:
    """A convolution's groups would fix a graph's batch."""
    _, height, width, channels = cells.shape
    padded, taps = F.pad(cells, (0, 0, 1, 1, 1, 1)), filters.reshape(-1, 1, 1, channels, 9)
    terms = [
        padded.narrow(1, tap // 3, height).narrow(2, tap % 3, width) * taps[..., tap] for tap in range(9)
    ]
    return sum(terms[1:], terms[0]).permute(0, 3, 1, 2)


@replaced_by(_filtered_by_taps, when=lambda *_: is_traced_or_exported())
def _filtered(cells: Tensor, filters: Tensor) -> Tensor:
    """`(batch, H, W, C)` as an image, under a filter for each picture and channel."""
    batch, height, width, channels = cells.shape
    side_by_side = cells.permute(1, 2, 0, 3).contiguous().view(1, height, width, batch * channels)
    y = F.conv2d(
        side_by_side.permute(0, 3, 1, 2), filters.reshape(-1, 1, 3, 3), padding=1, groups=batch * channels
    )
    return y[0].unflatten(0, (batch, channels))
