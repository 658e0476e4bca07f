"""LiSA in plain PyTorch, linear in the number of tokens. It scripts, traces and exports.

Per-head tensors are `(batch, h, n, d)`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import exported_as, recomputed, replaced_by
from lisa_models.ops.lisa import export_forms
from lisa_models.ops.lisa.features import add_key_positions, focused_features
from lisa_models.ops.lisa.operands import EPSILON, Grid, Settings, Weights
from lisa_models.ops.precision import HALVES, WideDots, widened


def attend(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    q, k, merged_v = qkv.chunk(3, dim=-1)
    k = add_key_positions(k, weights.key_pos, weights.key_pos_prefix)
    scale = weights.scale
    if scale is not None:
        q, k = _features(q, scale, settings), _features(k, scale, settings)
    heads, k = settings.num_heads, real_only(k, settings.mask)
    q, k, v = split_heads(q, heads), split_heads(k, heads), split_heads(merged_v, heads)
    if weights.alpha is None and settings.local_window > 0:
        y = local_attention(q, k, v, settings)
    else:
        left, right, root = _factors(q, k, settings)
        y = mix(q, k, v, left, right, weights, settings, root)
    return add_convolution(merge_heads(y), merged_v, weights, settings)


def add_convolution(y: Tensor, v: Tensor, weights: Weights, settings: Settings) -> Tensor:
    conv_weight, grid = weights.conv_weight, (settings.height, settings.width)
    if conv_weight is None:
        return y
    return y + depthwise_conv(v, conv_weight, weights.conv_bias, grid, settings.num_prefix_tokens)


def real_only(x: Tensor, mask: Tensor | None) -> Tensor:
    """`(batch, n, ·)` with zeros for the padding, whatever it held."""
    return x if mask is None else x.masked_fill(~mask.unsqueeze(-1), 0.0)


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    # Contiguous, so that each later product does not make and keep a copy of its own.
    return x.unflatten(-1, (num_heads, x.shape[-1] // num_heads)).transpose(1, 2).contiguous()


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def as_images(x: Tensor, grid: Grid, num_prefix_tokens: int, groups: int = 1) -> Tensor:
    """The grid's tokens of `(batch, n, C)` as `(batch · groups, C / groups, *grid)`, with channels last."""
    cells = split_heads(x[:, num_prefix_tokens:], groups).flatten(0, 1).unflatten(1, grid)
    return cells.permute([0, len(grid) + 1] + list(range(1, len(grid) + 1)))  # noqa: RUF005  TorchScript


def as_tokens(images: Tensor, num_prefix_tokens: int, groups: int = 1) -> Tensor:
    """Undoes `as_images`, with zeros for the prefix."""
    tokens = images.flatten(2).unflatten(0, (images.shape[0] // groups, groups)).permute(0, 3, 1, 2)
    return F.pad(tokens.flatten(2), (0, 0, num_prefix_tokens, 0))


def stochastic_factors(q: Tensor, k: Tensor, epsilon: float = EPSILON) -> tuple[Tensor, Tensor]:
    """L `(n, d)` and R `(d, n)` with S = L R. Their rows sum to at most 1."""
    z = k.sum(-2, keepdim=True)
    # Any positive c cancels, so it can be detached; clamping z itself would bias the gradient of k.
    c = z.detach().clamp_min(1e-12)
    return q * c / (q @ z.transpose(-1, -2) + epsilon), (k / c).transpose(-1, -2)


def mix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    left: Tensor,
    right: Tensor,
    weights: Weights,
    settings: Settings,
    root: Tensor | None = None,
) -> Tensor:
    """(1 − α) Yg + α Yl for any transition matrix `left @ right`. `q` and `k` feed the gate and Yl.

    With `root`, the matrix is `left @ right * root`: an export keeps 1/√n apart, for fp16's sake.
    """
    infinite_beta = settings.infinite_beta
    if infinite_beta is not None:
        y = infinite_walk(left, right, v, infinite_beta, root)
    else:
        y = walk(left, right, v, hop_weights(q, k, weights), root)
    alpha = weights.alpha
    if alpha is None:
        return y
    return torch.lerp(y, local_attention(q, k, v, settings), alpha)


def hop_weights(q: Tensor, k: Tensor, weights: Weights) -> Tensor:
    given, fc1_weight, fc2_weight = weights.hop_weights, weights.fc1_weight, weights.fc2_weight
    if given is not None:
        return given
    assert fc1_weight is not None and fc2_weight is not None
    on_query, on_key = fc1_weight.chunk(2, dim=1)  # spares a copy of [q ; k]
    hidden = F.relu(F.linear(q, on_query, weights.fc1_bias) + F.linear(k, on_key))
    # A softmax along a last axis of 3 is not vectorised.
    return F.linear(hidden, fc2_weight, weights.fc2_bias).transpose(-1, -2).softmax(-2).transpose(-1, -2)


def walk(left: Tensor, right: Tensor, v: Tensor, beta: Tensor, root: Tensor | None = None) -> Tensor:
    """Σₜ βₜ Sᵗ v, where Sᵗ v = L (R L)ᵗ⁻¹ (R v)."""
    betas = beta.unsqueeze(-1).unbind(-2)
    y = betas[0] * v
    if len(betas) == 1:
        return y
    summary = right @ _times(v, root)
    y = torch.addcmul(y, betas[1], left @ summary)
    if len(betas) > 2:
        core = _times(right @ left, root)
        for weight in betas[2:]:
            summary = core @ summary
            y = torch.addcmul(y, weight, left @ summary)
    return y


def infinite_walk(left: Tensor, right: Tensor, v: Tensor, beta: float, root: Tensor | None = None) -> Tensor:
    """(1 − β) Σₜ βᵗ Sᵗ v, by one solve with the core R L."""
    core, summary = _times(right @ left, root), right @ _times(v, root)
    return (1 - beta) * v + beta * (left @ _geometric_series(core, summary, beta).to(v.dtype))


@exported_as(export_forms.geometric_series)
def _geometric_series(core: Tensor, summary: Tensor, beta: float) -> Tensor:
    core, summary = widened(core), widened(summary)
    identity = torch.eye(core.shape[-1], dtype=core.dtype, device=core.device)
    # With β < 1 this is never singular, and `solve` would wait for the card to check that.
    return (1 - beta) * torch.linalg.solve_ex(identity - beta * core, summary)[0]


@replaced_by(export_forms.local_attention, when=export_forms.takes_local_attention)
def local_attention(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    """Softmax attention over each token's neighbours inside the image. A prefix token sees itself alone."""
    prefix, window, mask = settings.num_prefix_tokens, settings.local_window, settings.mask
    grid = [settings.height, settings.width]
    if settings.depth != 1:
        grid = [settings.depth, settings.height // settings.depth, settings.width]
    queries = q[:, :, prefix:].unflatten(2, grid)
    keys = _shifted_views(k[:, :, prefix:].unflatten(2, grid), window)
    values = _shifted_views(v[:, :, prefix:].unflatten(2, grid), window)
    real = torch.ones_like(q[:1, :1, :, :1]) if mask is None else mask[:, None, :, None].to(q.dtype)
    inside = _shifted_views(real[:, :, prefix:].unflatten(2, grid), window)
    inside[len(inside) // 2] = torch.ones_like(inside[0])  # or padding's softmax would be over nothing
    logits = _dots(queries, keys) * q.shape[-1] ** -0.5
    logits = logits.masked_fill(torch.stack(inside).squeeze(-1) == 0, -math.inf)
    shares = logits.softmax(0).to(v.dtype).unsqueeze(-1).unbind(0)
    y = shares[0] * values[0]
    for tap in range(1, len(values)):
        y = torch.addcmul(y, shares[tap], values[tap])
    y = y.flatten(2, -2)
    return y if prefix == 0 else torch.cat([v[:, :, :prefix], y], dim=2)


def depthwise_conv(
    v: Tensor, weight: Tensor, bias: Tensor | None, grid: tuple[int, int], num_prefix_tokens: int
) -> Tensor:
    """The zero-padded convolution of `v`, `(batch, n, C)`. Fewer than C filters are shared by the heads."""
    channels = v.shape[-1]
    copies = channels // weight.shape[0]
    # Tokens are channels-last images already; dense memory lets the convolution see that.
    image = v[:, num_prefix_tokens:].contiguous().unflatten(1, grid).permute(0, 3, 1, 2)
    bias = None if bias is None else bias.repeat(copies)
    y = F.conv2d(image, weight.repeat(copies, 1, 1, 1), bias, padding=weight.shape[-1] // 2, groups=channels)
    y = y.permute(0, 2, 3, 1).flatten(1, 2)
    return y if num_prefix_tokens == 0 else F.pad(y, (0, 0, num_prefix_tokens, 0))


@exported_as(export_forms.lisa_factors)
def _factors(q: Tensor, k: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor | None]:
    """`left`, `right` and `root`, as `mix` takes them."""
    left, right = stochastic_factors(q, k)
    return left, right, None


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


@replaced_by(lambda q, keys: WideDots.apply(q, *keys), when=lambda q, _: q.dtype in HALVES)
def _dots(queries: Tensor, keys: list[Tensor]) -> Tensor:
    return torch.stack([(queries * key).sum(-1) for key in keys])


def _shifted_views(image: Tensor, window: int) -> list[Tensor]:
    """One view of `(batch, h, *grid, d)` per position in the window, zero outside the grid."""
    views = [F.pad(image, [0, 0] + [window // 2] * (2 * (image.ndim - 3)))]
    for axis in range(2, image.ndim - 1):
        shifted: list[Tensor] = []
        for view in views:
            for offset in range(window):
                shifted.append(view.narrow(axis, offset, image.shape[axis]))
        views = shifted
    return views


@recomputed  # φ would keep four copies of x
def _features(x: Tensor, scale: Tensor, settings: Settings) -> Tensor:
    return focused_features(x, scale, settings.focus_power, settings.elu)
