"""The layer as a torch module. `MHLA.to_torch` makes one and `MHLA.from_torch` reads it back."""

import torch
from torch import Tensor, nn

__all__ = ["LinearAttention"]


class LinearAttention(nn.Module):
    """Causal multi-head linear attention, from V (heads, outputs, width) and Q (heads, width, width)."""

    def __init__(self, V: Tensor, Q: Tensor) -> None:
        super().__init__()
        self.V = nn.Parameter(V)
        self.Q = nn.Parameter(Q)

    def forward(self, x: Tensor) -> Tensor:
        """(..., tokens, width) to (..., tokens, outputs): the output at every prefix."""
        return self.attend(torch.cumsum(x[..., :, None] * x[..., None, :], dim=-3), x)

    def attend(self, moments: Tensor, last: Tensor) -> Tensor:
        """The output from S = Σ z zᵀ (..., width, width) and the last token (..., width)."""
        queries = (last @ self.Q.flatten(0, 1).T).unflatten(-1, self.Q.shape[:2])
        return (queries @ moments).flatten(-2) @ self.V.transpose(1, 2).flatten(0, 1)
