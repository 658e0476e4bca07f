"""Rank-augmented linear attention (Fan et al., CVPR 2025): weighted keys, and a gate on the output."""

import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.from_softmax import silence_convolutions
from lisa_models.layers.peers.parts import Peer, dots, open_gate
from lisa_models.layers.peers.rotary import axial_turns, rotary_attention
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.precision import widened


class RALAttention(Peer):
    """A key counts as much as the mean query attends to it, which raises the rank of kᵀv."""

    def __init__(
        self, dim: int, num_heads: int, grid_size: tuple[int, int] | None = None, num_prefix_tokens: int = 0
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        if dim // num_heads % 4:
            raise ValueError(
                f"rala's rotary positions need heads whose width is a multiple of 4, got {dim // num_heads}"
            )
        self.output_gate = nn.Linear(dim, dim)
        self.lepe = nn.Conv2d(dim, dim, 5, padding=2, groups=dim)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        q, k = self._heads(F.elu(q).add_(1)), self._heads(F.elu(k).add_(1))
        width = self.dim // self.num_heads
        weights = widened(dots(k, q.mean(1) * width**-0.5)).softmax(-1) * x.shape[1]
        k = k * weights.mT.unsqueeze(-1)
        turns = axial_turns(q, grid, self.num_prefix_tokens, width // 4, max(width // 4 - 1, 1))
        local = self._heads(self._tokens(self.lepe(self._image(v, grid))))
        return self.proj(rotary_attention(q, k, self._heads(v), turns, local) * self.output_gate(x))

    def start_from_softmax(self) -> None:
        silence_convolutions(self)
        open_gate(self.output_gate)
