"""Landmark attention as a layer with softmax's weights, and the same with LiSA's walk over the landmarks."""

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp, register_notrace_module
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.factors import LandmarkFactors
from lisa_models.ops.dispatch import explain_choice, settled_backend
from lisa_models.ops.landmark import attention, clusters
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.precision import in_full_precision, widened


@register_notrace_module
class LandmarkAttention(nn.Module):
    """Owns nothing but `qkv` and `proj`, so a softmax model's weights load unchanged."""

    follows_softmax = True

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: tuple[int, int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        landmarks: int | None = None,
        window: int | None = None,
        exact_below: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        self.num_heads, self.num_prefix_tokens = num_heads, num_prefix_tokens
        resolved = LandmarkOptions(landmarks, window, exact_below)
        self.landmarks, self.window, self.exact_below = (
            resolved.landmarks,
            resolved.window,
            resolved.exact_below,
        )
        self.options: dict[str, Any] = asdict(resolved)
        self.qkv = nn.Linear(dim, 3 * dim, device=device, dtype=dtype)
        self.proj = nn.Linear(dim, dim, device=device, dtype=dtype)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.proj(self._propagate(q, k, v, grid).transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())

    def factors(self, x: Tensor, grid: tuple[int, int]) -> LandmarkFactors:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return LandmarkFactors(
            q * q.shape[-1] ** -0.5,
            k,
            v,
            self._propagate(q, k, v, grid),
            clusters.assign(k[:, :, self.num_prefix_tokens :], grid, self.landmarks),
            self.landmarks,
            0 if grid[0] * grid[1] < self.exact_below else self.window,
            *self._walk_weights(q, k),
        )

    def explain_backend(self, device: torch.device) -> tuple[str, str]:
        backend, reason = explain_choice(device)
        exact = f"; exact softmax below {self.exact_below:,} patches" if self.exact_below > 1 else ""
        return backend, reason + exact

    def _walk_weights(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """β, and each head's gain."""
        return q[..., :0], q.new_zeros(self.num_heads)

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        return self._one_hop(q, k, v, grid)

    def _one_hop(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        if not torch.jit.is_scripting():
            chosen = LandmarkOptions(self.landmarks, self.window, self.exact_below)
            return attention.attend_at_any_size(
                settled_backend(self), q, k, v, grid, self.num_prefix_tokens, None, chosen
            )
        if grid[0] * grid[1] < self.exact_below:
            return F.scaled_dot_product_attention(q, k, v)
        return attention.attend(q, k, v, grid, q.shape[-1] ** -0.5, self.landmarks, self.window)


@register_notrace_module
class LiSALandmarkAttention(LandmarkAttention):
    """Adds `walk_gain · (Σₜ βₜ Sᵗ v − S v)`, where S = L R runs over the landmarks. The gain starts at 0."""

    option_names = ("truncation", "landmarks", "window", "exact_below")

    def __init__(
        self, dim: int, num_heads: int, *args: Any, truncation: int | None = None, **landmark_options: Any
    ) -> None:
        super().__init__(dim, num_heads, *args, **landmark_options)
        self.hops = self.options["truncation"] = options.whole_number("truncation", truncation, 3, minimum=2)
        place: dict[str, Any] = {"device": self.qkv.weight.device, "dtype": self.qkv.weight.dtype}
        self.gate = Mlp(2 * dim // num_heads, dim // num_heads, self.hops, act_layer=nn.ReLU, **place)
        self.walk_gain = nn.Parameter(torch.zeros(num_heads, **place))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.walk_gain)

    def _walk_weights(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return widened(self.gate(torch.cat([q, k], -1))).softmax(-1), self.walk_gain

    def _propagate(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int]) -> Tensor:
        y, beta = self._one_hop(q, k, v, grid), self._walk_weights(q, k)[0]
        change = _walk_less_one_hop(q, k, v, beta, grid, self.num_prefix_tokens, self.landmarks)
        return y + (self.walk_gain[:, None, None] * change).to(y.dtype)


@in_full_precision
def _walk_less_one_hop(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, grid: tuple[int, int], prefix: int, count: int
) -> Tensor:
    """Σₜ βₜ Sᵗ v − S v, over `count` landmarks."""
    q, k, v = widened(q), widened(k), widened(v)
    members = clusters.assign(k[:, :, prefix:], grid, count)
    logits = q @ clusters.means(k[:, :, prefix:], members, count).mT * q.shape[-1] ** -0.5
    left = (logits + clusters.sizes(members, count).to(q.dtype).log().mT).softmax(-1)
    hop, change = v, beta[..., :1] * v
    for t in range(1, beta.shape[-1]):
        hop = left @ clusters.means(hop[:, :, prefix:], members, count)
        change = change + (beta[..., t : t + 1] - float(t == 1)) * hop
    return change
