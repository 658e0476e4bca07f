"""Linear Stochastic Attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lisa_models.layers.factors import Factors, walk_factors
from lisa_models.layers.focused import FocusedLayer
from lisa_models.layers.hops import HopMixer
from lisa_models.ops.dispatch import settled_backend
from lisa_models.ops.lisa import portable
from lisa_models.ops.lisa.attention import FUSED, attend, explain_choice
from lisa_models.ops.lisa.operands import Grid, Settings, Weights, as_plane


class LiSAAttention(FocusedLayer, HopMixer):
    """A short random walk over all tokens, blended with attention over each token's neighbours.

    `None` means the default. An option that is off owns no parameter, and one that does not apply raises.

    Args:
        dim: channels, C.
        num_heads: heads, h, of width d = C / h.
        grid_size: the key table's grid, of one, two or three sides; a number stands for a square. Inputs may
            have any other grid with as many sides.
        num_prefix_tokens: class or register tokens ahead of the grid.
        truncation: terms of the walk, T (3), or `"inf"` with geometric weights.
        hop_weighting: `"gated"` (default), learned per token and head, or `"geometric"`.
        beta: ratio of the geometric weights (0.5).
        alpha: a fixed share for the local branch, from 0 to 1. Learned by default.
        local_window: side of the neighbourhood (3).
        feature_map: `"relu"` (default) or `"elu"`, which is elu + 1.
        focus_power: FLatten's focusing power (3); 1 turns focusing off.
        dwc_kernel_size: side of the depthwise convolution (5); 0 turns it off.
        use_key_pos: whether a learned position table is added to the keys (True).
        qkv_bias: whether `qkv` has a bias (True).
        qk_norm: a LayerNorm on each head's query and key, ahead of the key table (False).
        proj_drop: dropout on the output (0).
        lepe: give the convolution a filter per channel and the name `lepe`, as in BiFormer.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: int | Sequence[int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        truncation: int | str | None = None,
        hop_weighting: str | None = None,
        beta: float | None = None,
        alpha: float | None = None,
        local_window: int | None = None,
        feature_map: str | None = None,
        focus_power: float | None = None,
        dwc_kernel_size: int | None = None,
        use_key_pos: bool | None = None,
        qkv_bias: bool | None = None,
        qk_norm: bool | None = None,
        proj_drop: float | None = None,
        lepe: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            dim,
            num_heads,
            grid_size,
            num_prefix_tokens,
            feature_map=feature_map,
            focus_power=focus_power,
            dwc_kernel_size=dwc_kernel_size,
            use_key_pos=use_key_pos,
            qkv_bias=qkv_bias,
            qk_norm=qk_norm,
            proj_drop=proj_drop,
            lepe=lepe,
            device=device,
            dtype=dtype,
        )
        self.options |= self.init_hops(
            dim // num_heads,
            truncation=truncation,
            hop_weighting=hop_weighting,
            beta=beta,
            alpha=alpha,
            local_window=local_window,
            device=device,
            dtype=dtype,
        )
        if self.hops == 1 and self.local_window == 0:  # nothing reads q or k, and unused parameters stop DDP
            self.scale = self.key_pos = self.key_pos_prefix = None
        self._start_near_flatten()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._start_near_flatten()

    def _start_near_flatten(self) -> None:
        """A fresh local softmax is a box blur, and a large share for it costs accuracy."""
        self.favour_one_hop()
        if self.alpha_logit is not None:
            nn.init.constant_(self.alpha_logit, -2.0)

    def forward(self, x: Tensor, grid: Grid | None = None, mask: Tensor | None = None) -> Tensor:
        """The tokens, mixed.

        Args:
            x: `(batch, n, C)`: the prefix tokens, then the grid's in row-major order.
            grid: its sides, such as `(H, W)`. By default, `grid_size`.
            mask: `(batch, n)` booleans, true for real tokens. The others affect nothing, and give zeros.
        """
        sides = self._checked_grid(x, grid, mask)
        qkv = self._project(x, mask)
        fc1_weight, fc1_bias, fc2_weight, fc2_bias = self._gate_parameters()
        conv_weight, conv_bias = self._conv_parameters()
        weights = Weights(
            self._key_table(sides, mask),
            self.key_pos_prefix,
            self.scale,
            fc1_weight,
            fc1_bias,
            fc2_weight,
            fc2_bias,
            self._fixed_hop_weights(qkv, self.num_heads, x.shape[1]),
            self._fixed_alpha(qkv),
            conv_weight,
            conv_bias,
            self.alpha_logit,
        )
        rows, columns = as_plane(sides)
        settings = Settings(
            self.num_heads,
            rows,
            columns,
            self.num_prefix_tokens,
            self.local_window,
            self.focus_power,
            self.feature_map == "elu",
            self.infinite_beta,
            sides[0] if len(sides) == 3 else 1,
            mask,
        )
        if fc1_weight is None and self.gate is not None:
            y = self._attend_calling_gate(qkv, weights, settings)
        else:
            y = self._attend(qkv, weights, settings)
        if conv_weight is None:
            y = self._add_called_convolution(y, qkv[:, :, 2 * self.dim :], sides)
        return self._output(y, mask)

    def _attend(self, qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
        if not torch.jit.is_scripting():
            return attend(qkv, weights, settings, settled_backend(self))
        return portable.attend(qkv, weights, settings)

    def _attend_calling_gate(self, qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
        """The gate reads the features, so they are mapped here, and the backend is given both."""
        mapped = portable.mapped_ahead(qkv, weights, settings)
        q, k, _ = mapped.chunk(3, dim=-1)
        beta = self._call_gate(self._heads(q), self._heads(k), qkv.dtype)
        alpha, conv_weight, conv_bias, logit = weights[8:]
        rest = Weights(None, None, None, None, None, None, None, beta, alpha, conv_weight, conv_bias, logit)
        return self._attend(mapped, rest, settings).to(qkv.dtype)

    def start_from_softmax(self) -> None:
        super().start_from_softmax()
        self.favour_one_hop()
        if self.alpha_logit is not None:  # a trained q and k make a local softmax that is worth half
            nn.init.zeros_(self.alpha_logit)

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        q, k, v = map(self._heads, self._features(x, grid, None))
        left, right = portable.stochastic_factors(q, k)
        return walk_factors(self, q, k, v, left, right, grid)

    def explain_backend(self, device: torch.device) -> tuple[str, str]:
        """The backend that runs on `device`, and why."""
        backend, reason = explain_choice(device)
        if self.infinite_beta is not None and backend in FUSED:
            return "portable", f"{backend} has no infinite walk"
        if self.grid_dimensions == 3 and backend in FUSED:
            return "portable", f"{backend} takes no grid of three dimensions"
        return backend, reason
