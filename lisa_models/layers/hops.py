"""What LiSA adds to a one-hop attention: the hop weights and the blend with the local branch."""

from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.unmodified import plain_gate_tensors
from lisa_models.ops.lisa import portable
from lisa_models.ops.lisa.operands import Grid, Settings, Transition, Weights, has_walk
from lisa_models.ops.precision import in_full_precision, wide_dtype, widened

HOP_OPTIONS = ("truncation", "hop_weighting", "beta", "alpha", "local_window")
_mix = in_full_precision(portable.mix)


class HopMixer(nn.Module):
    """Base of the multi-hop layers. A subclass calls `init_hops` in its constructor."""

    def init_hops(
        self,
        head_width: int,
        *,
        truncation: int | str | None = None,
        hop_weighting: str | None = None,
        beta: float | None = None,
        alpha: float | None = None,
        local_window: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> dict[str, Any]:
        """Create `gate` and `alpha_logit` where they have a use, and return the options that apply."""
        self.fixed_alpha = None if alpha is None else options.number("alpha", alpha, 0, 0, 1)
        resolved: dict[str, Any] = {"alpha": self.fixed_alpha}
        if self.fixed_alpha == 0:
            options.refuse_given("alpha=0 turns the local branch off", local_window=local_window)
        else:
            resolved["local_window"] = options.odd_size("local_window", local_window, 3)
        if self.fixed_alpha == 1:
            walk_options = {"truncation": truncation, "hop_weighting": hop_weighting, "beta": beta}
            options.refuse_given("alpha=1 turns the walk off", **walk_options)
        else:
            resolved |= _resolve_walk(truncation, hop_weighting, beta)

        self.local_window: int = resolved.get("local_window", 0)
        self.beta: float = resolved.get("beta", 0.0)
        infinite = resolved.get("truncation") == "inf"
        self.infinite_beta = self.beta if infinite else None
        self.hops: int = 0 if infinite else resolved.get("truncation", 0)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        gated = resolved.get("hop_weighting") == "gated" and self.hops > 1  # a single hop has weight 1
        self.gate = Mlp(2 * head_width, head_width, self.hops, act_layer=nn.ReLU, **place) if gated else None
        self.alpha_logit = nn.Parameter(torch.zeros(1, **place)) if alpha is None else None
        return resolved

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        left: Tensor,
        right: Tensor,
        grid: tuple[int, int],
        prefix: int,
        root: Tensor | None = None,
    ) -> Tensor:
        """(1 − α) Yg + α Yl for the transition matrix `left @ right`, times `root` if that is given.

        Tensors are `(batch, h, n, ·)`.
        """
        fc1_weight, fc1_bias, fc2_weight, fc2_bias = self._gate_parameters()
        hop_weights = self._fixed_hop_weights(v, v.shape[1], v.shape[2])
        if fc1_weight is None and hop_weights is None:
            hop_weights = self._call_gate(q, k, v.dtype)
        weights = Weights(
            fc1_weight=fc1_weight,
            fc1_bias=fc1_bias,
            fc2_weight=fc2_weight,
            fc2_bias=fc2_bias,
            hop_weights=hop_weights,
            alpha=self._fixed_alpha(v),
            alpha_logit=self.alpha_logit,
        )
        height, width = grid
        settings = Settings(
            v.shape[1], height, width, prefix, self.local_window, infinite_beta=self.infinite_beta
        )
        transition = Transition(widened(left), widened(right), root) if has_walk(weights, settings) else None
        return _mix(widened(q), widened(k), widened(v), transition, weights, settings).to(v.dtype)

    @torch.no_grad()
    def favour_one_hop(self) -> None:
        if self.gate is not None and self.gate.fc2.bias is not None:
            self.gate.fc2.bias[1] = 2.0

    def _gate_parameters(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """The weights and biases, unless the gate has to be called."""
        if not torch.jit.is_scripting():
            return plain_gate_tensors(self.gate) or (None, None, None, None)
        return None, None, None, None

    def _call_gate(self, q: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor | None:
        """β, if there is a gate. `dtype` is the layer's, where `q` and `k` may be wider."""
        if self.gate is not None:
            return widened(self.gate(torch.cat([q, k], -1).to(dtype))).softmax(-1)
        return None

    def _fixed_hop_weights(self, x: Tensor, heads: int, tokens: int) -> Tensor | None:
        """The geometric weights (1 − β) βᵗ / (1 − βᵀ), where there is a finite walk and no gate."""
        if self.gate is not None or self.hops == 0:
            return None
        powers = torch.pow(self.beta, torch.arange(self.hops, dtype=wide_dtype(x), device=x.device))
        return (powers / powers.sum()).expand(x.shape[0], heads, tokens, self.hops)

    def _fixed_alpha(self, x: Tensor) -> Tensor | None:
        fixed = self.fixed_alpha
        if fixed is not None:  # noqa: SIM102  TorchScript narrows the type only in a test of its own
            if 0.0 < fixed < 1.0:
                return torch.full((1,), fixed, dtype=wide_dtype(x), device=x.device)
        return None

    def extra_products(self, x: Tensor, grid: Grid | None = None, mask: Tensor | None = None) -> int:
        neighbours = self.local_window ** getattr(self, "grid_dimensions", 2)
        return 2 * neighbours * x.numel()  # a logit and a weighted value for each


def _resolve_walk(
    truncation: int | str | None, hop_weighting: str | None, beta: float | None
) -> dict[str, Any]:
    weighting = options.choice("hop_weighting", hop_weighting, ("gated", "geometric"))
    infinite = truncation in ("inf", float("inf"))
    resolved: dict[str, Any] = {
        "truncation": "inf" if infinite else options.whole_number("truncation", truncation, 3, minimum=1),
        "hop_weighting": weighting,
    }
    if weighting == "gated":
        options.refuse_given("the gate weighs the hops unless hop_weighting='geometric'", beta=beta)
        if infinite:
            raise ValueError("a gate cannot weigh infinitely many hops; add hop_weighting='geometric'")
        return resolved
    resolved["beta"] = options.number("beta", beta, 0.5, 0, 1)
    if resolved["beta"] in (0, 1):
        raise ValueError(f"beta must lie strictly between 0 and 1, got {beta!r}")
    return resolved
