"""Global softmax attention, as in ViT."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.base import AttentionLayer


class SoftmaxAttention(AttentionLayer):
    """Fused softmax attention with timm's state-dict keys. The grid plays no part."""

    follows_softmax = True

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: tuple[int, int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        self.qkv = nn.Linear(dim, 3 * dim, device=device, dtype=dtype)
        self.proj = nn.Linear(dim, dim, device=device, dtype=dtype)

    def forward(self, x: Tensor, grid: tuple[int, int] | None = None) -> Tensor:
        q, k, v = self._project(x)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v by head."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return q, k, v
