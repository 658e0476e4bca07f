"""The way into LiSA's backends, for the layer and for the bare operator."""

import torch
from torch import Tensor

from lisa_models.ops.dispatch import BACKENDS, choose_backend, requested_backend
from lisa_models.ops.lisa import portable, reference
from lisa_models.ops.lisa.native import NativeBackend
from lisa_models.ops.lisa.operands import Settings, Weights, check_grid
from lisa_models.ops.lisa.triton.backend import TRITON

FUSED = {backend.name: backend for backend in (TRITON, NativeBackend())}  # the others can run any call


def lisa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    hop_weights: Tensor,
    grid: tuple[int, int],
    alpha: float | Tensor = 0.5,
    num_prefix_tokens: int = 0,
    local_window: int = 3,
) -> Tensor:
    """The random walk over the tokens, blended with local attention: (1 − α) Σₜ βₜ Sᵗ v + α Yl.

    Args:
        q: the queries' non-negative features, `(batch, h, n, d)`.
        k: the keys' features, likewise.
        v: values, of the same shape, as is the result.
        hop_weights: β, `(batch, h, n, T)`.
        grid: height and width of the tokens that follow the prefix, in row-major order.
        alpha: the local branch's share; a number, or a tensor of one element.
        num_prefix_tokens: class or register tokens ahead of the grid.
        local_window: the neighbourhood's side, which is odd.
    """
    _check_tensors(q, k, v, hop_weights)
    if num_prefix_tokens < 0:
        raise ValueError(f"num_prefix_tokens must not be negative, got {num_prefix_tokens}")
    if local_window < 1 or local_window % 2 == 0:
        raise ValueError(f"local_window must be odd and positive, got {local_window}")
    check_grid(q.shape[2], grid, num_prefix_tokens)
    if not isinstance(alpha, Tensor):
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must lie between 0 and 1, got {alpha}")
        alpha = torch.full((1,), alpha, dtype=torch.promote_types(v.dtype, torch.float32), device=v.device)
    if alpha.numel() != 1:
        raise ValueError(f"alpha must hold one number, got shape {tuple(alpha.shape)}")

    _, heads, _, head_width = q.shape
    qkv = torch.stack([x.transpose(1, 2) for x in (q, k, v)], dim=2).flatten(2)
    weights = Weights(hop_weights=hop_weights, alpha=alpha.to(v.device).reshape(1))
    settings = Settings(heads, grid[0], grid[1], num_prefix_tokens, local_window)
    y = attend(qkv, weights, settings, requested_backend())
    return y.unflatten(-1, (heads, head_width)).transpose(1, 2).to(v.dtype)


def attend(qkv: Tensor, weights: Weights, settings: Settings, requested: str) -> Tensor:
    """Everything between a layer's two projections: `(batch, n, 3C)` to `(batch, n, C)`."""
    backend = backend_for(requested, qkv, weights, settings)
    if backend in FUSED:
        return FUSED[backend].attend(qkv, weights, settings, by_name=requested != "auto")
    return (portable.attend if backend == "portable" else reference.attend)(qkv, weights, settings)


def backend_for(requested: str, qkv: Tensor, weights: Weights, settings: Settings) -> str:
    def why_not(name: str) -> str | None:
        if name not in FUSED:
            return None
        reason = FUSED[name].why_not(qkv, weights, settings)
        return reason if reason or requested == name else FUSED[name].why_untrusted(qkv, weights, settings)

    return choose_backend(requested, why_not)


def describe_backends() -> dict[str, str]:
    """Whether each backend can run on this machine, and why not."""
    return {name: FUSED[name].describe() if name in FUSED else "available" for name in BACKENDS[1:]}


def explain_choice(device: torch.device | str) -> tuple[str, str]:
    """The backend that a default layer takes on `device`, and the reason."""
    requested = requested_backend()
    reasons = {name: backend.why_not_on(torch.device(device)) for name, backend in FUSED.items()}
    if requested != "auto":
        reason = reasons.get(requested)
        return requested, "asked for by name" + (f", but cannot run: {reason}" if reason else "")
    chosen = choose_backend(requested, reasons.get)
    if chosen in FUSED:
        return chosen, FUSED[chosen].why_chosen
    return chosen, "; ".join(f"{name} cannot run: {reason}" for name, reason in reasons.items() if reason)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, hop_weights: Tensor) -> None:
    if q.ndim != 4 or not q.shape == k.shape == v.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must share one shape, (batch, heads, tokens, width); got {shapes}")
    if hop_weights.shape[:-1] != q.shape[:-1] or hop_weights.shape[-1] < 1:
        raise ValueError(
            f"hop_weights must be (batch, heads, tokens, hops) with {tuple(q.shape[:-1])} first and at least "
            f"one hop; got {tuple(hop_weights.shape)}"
        )
    if not all(x.is_floating_point() and x.device == q.device for x in (q, k, v, hop_weights)):
        raise ValueError("q, k, v and hop_weights must be floating-point tensors on one device")
