"""What several of the peers are made of. Per-head tensors are `(batch, n, h, d)`, as `qkv` lays them out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.options import whole_number


class Peer(nn.Module):
    """Owns softmax's `qkv` and `proj`, so that every peer can start from a softmax model."""

    def __init__(self, dim: int, num_heads: int, num_prefix_tokens: int) -> None:
        super().__init__()
        if dim % whole_number("num_heads", num_heads, 0, minimum=1):
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        self.dim, self.num_heads, self.num_prefix_tokens = dim, num_heads, num_prefix_tokens
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, x.shape[-1] // self.num_heads))

    def _image(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """The grid's tokens as a channels-last image."""
        return x[:, self.num_prefix_tokens :].contiguous().unflatten(1, grid).permute(0, 3, 1, 2)

    def _tokens(self, image: Tensor) -> Tensor:
        """The reverse, with zeros for the prefix tokens."""
        x = image.permute(0, 2, 3, 1).flatten(1, 2)
        return x if self.num_prefix_tokens == 0 else F.pad(x, (0, 0, self.num_prefix_tokens, 0))


def open_gate(gate: nn.Linear) -> None:
    """Make a gate that multiplies the output pass it unchanged."""
    nn.init.zeros_(gate.weight)
    nn.init.ones_(gate.bias)


def mean_outer_product(k: Tensor, v: Tensor) -> Tensor:
    """kᵀv / n, as `(batch, h, ·, d)`."""
    keys, values, count = k.permute(0, 2, 3, 1), v.transpose(1, 2), k.shape[1]
    if v.dtype == torch.float16:  # where the sum would overflow
        return (keys * count**-0.5).to(v.dtype) @ (values * count**-0.5)
    return keys.to(v.dtype) @ values / count


def read(q: Tensor, summary: Tensor) -> Tensor:
    """Each head's queries times its `(d, ·)` summary."""
    return (q.transpose(1, 2).to(summary.dtype) @ summary).transpose(1, 2)


def dots(x: Tensor, vector: Tensor) -> Tensor:
    """`(batch, h, n)`: each token times its head's `vector`. A row times a matrix is the faster order."""
    return (vector.unsqueeze(2) @ x.permute(0, 2, 3, 1).to(vector.dtype)).squeeze(2)
