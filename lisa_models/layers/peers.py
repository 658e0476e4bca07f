"""Four recent linear attentions for vision, to compare with: InLine, MLLA, RALA and PolaFormer's.

Per-head tensors are `(batch, n, h, d)`, as `qkv` lays them out.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.base import AttentionLayer
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.ops.capture import is_recorded, is_traced_or_exported, replaced_by
from lisa_models.ops.lisa.operands import EPSILON, check_grid
from lisa_models.ops.lisa.portable import add_key_positions, as_images, as_tokens
from lisa_models.ops.precision import full_precision, wide_dtype, widened


class Peer(AttentionLayer):
    """Owns softmax's `qkv` and `proj`, so that every peer can start from a softmax model."""

    def __init__(self, dim: int, num_heads: int, num_prefix_tokens: int) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, x.shape[-1] // self.num_heads))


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


def rotary_attention(
    q: Tensor, k: Tensor, v: Tensor, turns: Tensor, local: Tensor, epsilon: float = EPSILON
) -> Tensor:
    """`local` plus linear attention. Only its numerator sees the positions, so the divisor stays positive."""
    normaliser = (dots(q, k.mean(1)) + epsilon).mT.unsqueeze(-1)
    y = read(_rotated(q, turns), mean_outer_product(_rotated(k, turns), v))
    return torch.addcdiv(local, y, normaliser.to(y.dtype)).flatten(2)


def axial_turns(x: Tensor, grid: tuple[int, int], prefix: int, count: int, steps: int) -> Tensor:
    """`(n, 2 · count, 2)`: a cosine and a sine for each pair of channels, at `10,000^(−i / steps)` a cell.

    The first `count` pairs turn with the row, and the rest with the column. Prefix tokens do not turn.
    """
    if not torch.jit.is_scripting():  # a recorded graph must make its own table
        is_plain = not is_recorded() and type(x) is Tensor
        if is_plain and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return _kept_turns(tuple(grid), prefix, count, steps, x.device, wide_dtype(x))
    return _turns(grid, prefix, count, steps, x.device, wide_dtype(x))


def _turns(
    grid: tuple[int, int], prefix: int, count: int, steps: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    frequencies = torch.pow(10_000.0, torch.arange(count, device=device, dtype=dtype) / -steps)
    halves: list[Tensor] = []
    for axis in range(2):
        angles = torch.arange(grid[axis], device=device)[:, None] * frequencies
        along_axis = torch.stack([angles.cos(), angles.sin()], -1)
        halves.append(along_axis.unsqueeze(1 - axis).expand(grid[0], grid[1], -1, -1))
    turns = torch.cat(halves, 2).flatten(0, 1)
    return turns if prefix == 0 else torch.cat([turns[:1].expand(prefix, -1, -1), turns])


# Enough for a pyramid's stages. A table made in inference mode could not serve in training later.
_kept_turns = functools.lru_cache(maxsize=4)(torch.inference_mode(False)(_turns))


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """`turns` covers one head, and then serves them all, or it covers all the channels."""
    pairs = widened(x).flatten(2).unflatten(2, (-1, turns.shape[1], 2))
    return _complex_product(pairs, turns.unsqueeze(1)).reshape(x.shape)


def _product_by_parts(pairs: Tensor, turns: Tensor) -> Tensor:
    """Graphs have no complex numbers."""
    (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1)


@replaced_by(_product_by_parts, when=lambda *_: is_recorded())
def _complex_product(pairs: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))


class InLineAttention(Peer):
    """InLine (Han et al., NeurIPS 2024): rows normalised by subtraction, and a predicted filter.

    Token i gives token j the weight (1 + qᵢ · (kⱼ − mean k) / √d) / n. The feature map is the identity.
    """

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
        prefix = self.num_prefix_tokens
        local = as_tokens(_filtered(v[:, prefix:].unflatten(1, grid), filters), prefix)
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


class MLLAttention(Peer):
    """MLLA (Han et al., NeurIPS 2024): elu + 1, rotary positions and a convolution.

    The rotary positions span all the channels, so each head has its own axis and frequencies.
    """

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
        prefix, count = self.num_prefix_tokens, self.dim // 4
        turns = axial_turns(q, grid, prefix, count, count)
        local = self._heads(as_tokens(self.lepe(as_images(v, grid, prefix)), prefix))
        return self.proj(rotary_attention(q, k, self._heads(v), turns, local))


class RALAttention(Peer):
    """RALA (Fan et al., CVPR 2025): weighted keys, and a gate on the output.

    A key counts as much as the mean query attends to it, which raises the rank of kᵀv.
    """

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
        prefix, width = self.num_prefix_tokens, self.dim // self.num_heads
        weights = widened(dots(k, q.mean(1) * width**-0.5)).softmax(-1) * x.shape[1]
        k = k * weights.mT.unsqueeze(-1)
        turns = axial_turns(q, grid, prefix, width // 4, max(width // 4 - 1, 1))
        local = self._heads(as_tokens(self.lepe(as_images(v, grid, prefix)), prefix))
        return self.proj(rotary_attention(q, k, self._heads(v), turns, local) * self.output_gate(x))

    def start_from_softmax(self) -> None:
        super().start_from_softmax()
        open_gate(self.output_gate)


class PolaAttention(Peer):
    """PolaFormer (Meng et al., ICLR 2025): products of like and of opposite signs, kept apart.

    Half of a head's values are weighed by q⁺k⁺ + q⁻k⁻, and the other half by q⁺k⁻ + q⁻k⁺.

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

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        self.key_pos = resized_parameter(self.key_pos, grid)

    def start_from_softmax(self) -> None:
        super().start_from_softmax()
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
