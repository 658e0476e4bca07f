"""The attention of MLLA (Han et al., NeurIPS 2024): elu + 1, rotary positions and a convolution."""

import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.from_softmax import silence_convolutions
from lisa_models.layers.peers.parts import Peer
from lisa_models.layers.peers.rotary import axial_turns, rotary_attention
from lisa_models.ops.lisa.operands import check_grid


class MLLAttention(Peer):
    """The rotary positions span all the channels, so each head has its own axis and frequencies."""

    def __init__(
        self, dim: int, num_heads: int, grid_size: tuple[int, int] | None = None, num_prefix_tokens: int = 0
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        if dim % 4:
            raise ValueError(f"mlla's rotary positions need a width that is a multiple of 4, got {dim}")
        self.lepe = nn.Conv2d(dim, dim, 3, padding=1, groups=dim)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        q, k = self._heads(F.elu(q).add_(1)), self._heads(F.elu(k).add_(1))
        count = self.dim // 4
        turns = axial_turns(q, grid, self.num_prefix_tokens, count, count)
        local = self._heads(self._tokens(self.lepe(self._image(v, grid))))
        return self.proj(rotary_attention(q, k, self._heads(v), turns, local))

    def start_from_softmax(self) -> None:
        silence_convolutions(self)
