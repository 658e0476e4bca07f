"""PolaFormer's attention (Meng et al., ICLR 2025): products of like and of opposite signs, kept apart."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.from_softmax import silence_convolutions
from lisa_models.layers.peers.parts import Peer, mean_outer_product, open_gate, read
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.ops.capture import replaced_by
from lisa_models.ops.lisa.features import add_key_positions
from lisa_models.ops.lisa.operands import EPSILON, check_grid
from lisa_models.ops.lisa.portable import as_images, as_tokens
from lisa_models.ops.precision import full_precision, widened


class PolaAttention(Peer):
    """Half of a head's values are weighed by q⁺k⁺ + q⁻k⁻, and the other half by q⁺k⁻ + q⁻k⁺.

    Args:
        max_power: each channel learns a power between 1 and this (5), which is the paper's 1 + α.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: tuple[int, int],
        num_prefix_tokens: int = 0,
        *,
        max_power: float | None = None,
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        width = dim // num_heads
        if width % 2:
            raise ValueError(f"pola halves each head, so their width must be even; got {width}")
        self.max_power = options.number("max_power", max_power, 5, 1, 16)
        self.options = {"max_power": self.max_power}
        self.output_gate = nn.Linear(dim, dim)
        self.dwc = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.scale = nn.Parameter(torch.zeros(dim))
        self.power_logit = nn.Parameter(torch.zeros(dim))
        self.key_pos = nn.Parameter(torch.zeros(*grid_size, dim))
        self.key_pos_prefix = nn.Parameter(torch.zeros(num_prefix_tokens, dim)) if num_prefix_tokens else None

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        k = add_key_positions(k, resize_table(self.key_pos, grid), self.key_pos_prefix)
        q, k = self._signed_features(q), self._signed_features(k)
        prefix, heads = self.num_prefix_tokens, self.num_heads
        local = self._heads(as_tokens(self.dwc(as_images(v, grid, prefix, heads)), prefix, heads))
        return self.proj(_attend(q, k, self._heads(v), local) * self.output_gate(x))

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        self.key_pos = resized_parameter(self.key_pos, grid)

    def start_from_softmax(self) -> None:
        silence_convolutions(self)
        open_gate(self.output_gate)

    def _signed_features(self, x: Tensor) -> Tensor:
        """[x⁺ ; x⁻] for each head. One of the two is always zero, so one power serves both."""
        x = widened(x) / F.softplus(widened(self.scale))
        power = 1 + (self.max_power - 1) * widened(self.power_logit).sigmoid()
        # exp and log are faster than pow. The bound keeps the gradient of log finite.
        signed = self._heads((x.abs().clamp_min(1e-12).log() * power).exp() * x.sign())
        return torch.cat([signed, -signed], -1).relu_()


def _attend_widened(q: Tensor, k: Tensor, v: Tensor, local: Tensor) -> Tensor:
    """fp16 cannot hold the products of two powers."""
    with full_precision(v.device):
        return _attend(q, k, widened(v), local).to(v.dtype)


@replaced_by(_attend_widened, when=lambda q, k, v, local: v.dtype == torch.float16)
def _attend(q: Tensor, k: Tensor, v: Tensor, local: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Swapping the two signs in the small summaries spares swapping them in every query."""
    width, halves = v.shape[-1], (2, v.shape[-1] // 2)
    like, opposite = mean_outer_product(k, v).chunk(2, dim=-1)
    q, mean = q.to(v.dtype), k.mean(1).to(v.dtype)
    y = read(q, torch.cat([like, opposite.roll(width, 2)], -1))
    normalisers = read(q, torch.stack([mean, mean.roll(width, 2)], -1)) + epsilon
    y = torch.addcdiv(local.unflatten(3, halves), y.unflatten(3, halves), normalisers[..., None])
    return y.flatten(2)
