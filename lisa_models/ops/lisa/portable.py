"""LiSA in plain PyTorch, linear in the number of tokens. It scripts, traces and exports.

Per-head tensors are `(batch, h, n, d)`. Weights come in any precision, and are cast where they are used.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import exported_as, is_traced_or_exported, recomputed, replaced_by
from lisa_models.ops.lisa import export_forms
from lisa_models.ops.lisa.operands import EPSILON, Grid, Settings, Transition, Weights, alpha_of, has_walk
from lisa_models.ops.precision import HALVES, WideDots, cast_like, in_full_precision, widened
from lisa_models.ops.torch_internals import is_transformed

WIDENS_ON = ("cpu",)  # most processors emulate half-precision products, slowly


@in_full_precision
def attend(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    q, k, v = _in_working_precision(qkv).chunk(3, dim=-1)
    q, k, transition = _operands(
        q, k, weights.key_pos, weights.key_pos_prefix, weights.scale, settings, has_walk(weights, settings)
    )
    y = merge_heads(mix(q, k, split_heads(v, settings.num_heads), transition, weights, settings))
    filters, bias = cast_like(weights.conv_weight, v), cast_like(weights.conv_bias, v)
    if filters is not None:
        grid = (settings.height, settings.width)
        y = y + depthwise_conv(v, filters, bias, grid, settings.num_prefix_tokens)
    return y.to(qkv.dtype)


def _stays_in_half(qkv: Tensor) -> bool:
    """As on a GPU, where an fp32 copy of the tokens would double the bytes moved."""
    if qkv.dtype not in HALVES or qkv.device.type in WIDENS_ON or is_traced_or_exported():
        return False
    return torch.compiler.is_compiling() or not is_transformed()


@replaced_by(lambda qkv: qkv, when=_stays_in_half)
def _in_working_precision(qkv: Tensor) -> Tensor:
    return widened(qkv)


@recomputed
def _half_operands(
    q: Tensor,
    k: Tensor,
    key_pos: Tensor | None,
    key_pos_prefix: Tensor | None,
    scale: Tensor | None,
    settings: Settings,
    walks: bool,
) -> tuple[Tensor, Tensor, Transition | None]:
    dtype, heads = q.dtype, settings.num_heads
    if dtype == torch.float16:  # φ's cubes pass its range, so this step alone is wide. Nothing of it is kept
        q, k = widened(q), widened(k)
    k = add_key_positions(k, cast_like(key_pos, k), cast_like(key_pos_prefix, k))
    if scale is not None:
        scale = scale.to(q.dtype)
        q, k = (_focus(x, scale, settings.focus_power, settings.elu) for x in (q, k))
    q, k = split_heads(q, heads), split_heads(real_only(k, settings.mask), heads)
    if not walks:
        return q.to(dtype), k.to(dtype), None
    left, right = stochastic_factors(q, k)
    root = None
    if dtype == torch.float16:
        number = q.shape[2] ** -0.5
        right, root = right / number, q.new_full((), number)
    return q.to(dtype), k.to(dtype), Transition(left.to(dtype), right.to(dtype), root)


@replaced_by(_half_operands, when=lambda q, *_: q.dtype in HALVES)
def _operands(
    q: Tensor,
    k: Tensor,
    key_pos: Tensor | None,
    key_pos_prefix: Tensor | None,
    scale: Tensor | None,
    settings: Settings,
    walks: bool,
) -> tuple[Tensor, Tensor, Transition | None]:
    """φ(q) and φ(k) by head and, if there is a walk, their transition matrix."""
    k = add_key_positions(k, key_pos, key_pos_prefix)
    if scale is not None:
        scale = widened(scale)
        q, k = _features(q, scale, settings), _features(k, scale, settings)
    q, k = split_heads(q, settings.num_heads), split_heads(real_only(k, settings.mask), settings.num_heads)
    return q, k, _transition(q, k, settings) if walks else None


def mapped_ahead(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    """`qkv` with φ(q) and φ(k), in at least fp32, for a call without the key table and `scale`."""
    scale = weights.scale
    assert scale is not None
    q, k, v = qkv.chunk(3, dim=-1)
    k = add_key_positions(k, weights.key_pos, weights.key_pos_prefix)
    features = [focused_features(x, scale, settings.focus_power, settings.elu) for x in (q, k)]
    return torch.cat([features[0], features[1], widened(v)], dim=-1)


def add_key_positions(k: Tensor, key_pos: Tensor | None, key_pos_prefix: Tensor | None) -> Tensor:
    if key_pos is None:
        return k
    table = key_pos.flatten(-3, -2)
    if key_pos_prefix is None:
        return k + table
    if table.ndim == 3:  # one for each sample
        key_pos_prefix = key_pos_prefix.expand(k.shape[0], -1, -1)
    return k + torch.cat([key_pos_prefix, table], -2)


@recomputed  # φ would keep four copies of x
def _features(x: Tensor, scale: Tensor, settings: Settings) -> Tensor:
    return focused_features(x, scale, settings.focus_power, settings.elu)


def focused_features(x: Tensor, scale: Tensor, power: float, elu: bool) -> Tensor:
    """φ = ‖u‖ uᵖ / ‖uᵖ‖ over the last axis, in at least fp32."""
    return _focus(widened(x), widened(scale), power, elu)


def _focus(x: Tensor, scale: Tensor, power: float, elu: bool, epsilon: float = EPSILON) -> Tensor:
    """φ in the precision of `x`, which needs fp32's range."""
    if elu and x.dtype == torch.bfloat16:  # adding 1 to elu would round its tail away
        u = (torch.where(x > 0, x + 1, x.clamp_max(0).exp()) + epsilon) / F.softplus(scale)
    else:
        u = (F.elu(x) + (1 + epsilon) if elu else F.relu(x) + epsilon) / F.softplus(scale)
    return u if power == 1.0 else _sharpened(u, power)


@exported_as(export_forms.focus)
def _sharpened(u: Tensor, power: float) -> Tensor:
    # The row maximum cancels. Without it ‖u³‖ overflows fp32 near u = 1e7.
    powered = (u / u.detach().amax(-1, keepdim=True)) ** power
    length = torch.linalg.vector_norm(u, dim=-1, keepdim=True)
    return powered * (length / torch.linalg.vector_norm(powered, dim=-1, keepdim=True))


@exported_as(export_forms.transition)
def _transition(q: Tensor, k: Tensor, settings: Settings) -> Transition:
    left, right = stochastic_factors(q, k)
    return Transition(left, right)


def stochastic_factors(q: Tensor, k: Tensor, epsilon: float = EPSILON) -> tuple[Tensor, Tensor]:
    """L `(n, d)` and R `(d, n)` with S = L R. Their rows sum to at most 1."""
    z = k.sum(-2, keepdim=True)
    # Any positive c cancels, so it can be detached; clamping z itself would bias the gradient of k.
    c = z.detach().clamp_min(1e-12)
    return q * c / (q @ z.transpose(-1, -2) + epsilon), (k / c).transpose(-1, -2)


def mix(
    q: Tensor, k: Tensor, v: Tensor, transition: Transition | None, weights: Weights, settings: Settings
) -> Tensor:
    """(1 − α) Yg + α Yl for any transition matrix, or Yl without one. `q` and `k` feed the gate and Yl."""
    if transition is None:
        return _local_attention(q, k, v, settings)
    infinite_beta, alpha = settings.infinite_beta, alpha_of(weights)
    if infinite_beta is not None:
        y = _infinite_walk(transition, v, infinite_beta)
    else:
        y = _walk(transition, v, _hop_weights(q, k, weights))
    if alpha is None:
        return y
    if alpha.dtype != y.dtype:  # one for each token, so that its gradient is summed before it is rounded
        alpha = alpha.expand_as(y[..., :1]).to(y.dtype)
    return torch.lerp(y, _local_attention(q, k, v, settings), alpha)


def _hop_weights(q: Tensor, k: Tensor, weights: Weights) -> Tensor:
    given, fc1_weight, fc2_weight = weights.hop_weights, weights.fc1_weight, weights.fc2_weight
    if given is not None:
        return given.to(q.dtype)
    assert fc1_weight is not None and fc2_weight is not None
    on_query, on_key = fc1_weight.to(q.dtype).chunk(2, dim=1)  # spares a copy of [q ; k]
    hidden = F.relu(F.linear(q, on_query, cast_like(weights.fc1_bias, q)) + F.linear(k, on_key))
    logits = F.linear(hidden, fc2_weight.to(q.dtype), cast_like(weights.fc2_bias, q))
    return logits.transpose(-1, -2).softmax(-2).transpose(-1, -2)  # a last axis of 3 is not vectorised


def _walk(transition: Transition, v: Tensor, beta: Tensor) -> Tensor:
    """Σₜ βₜ Sᵗ v, where Sᵗ v = L (R L)ᵗ⁻¹ (R v)."""
    left, right, root = transition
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


def _infinite_walk(transition: Transition, v: Tensor, beta: float) -> Tensor:
    """(1 − β) Σₜ βᵗ Sᵗ v, by one solve with the core R L."""
    left, right, root = transition
    core, summary = _times(right @ left, root), right @ _times(v, root)
    return (1 - beta) * v + beta * (left @ _geometric_series(core, summary, beta).to(v.dtype))


@exported_as(export_forms.geometric_series)
def _geometric_series(core: Tensor, summary: Tensor, beta: float) -> Tensor:
    core, summary = widened(core), widened(summary)
    identity = torch.eye(core.shape[-1], dtype=core.dtype, device=core.device)
    # With β < 1 this is never singular, and `solve` would wait for the card to check that.
    return (1 - beta) * torch.linalg.solve_ex(identity - beta * core, summary)[0]


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


@replaced_by(export_forms.local_attention, when=export_forms.takes_local_attention)
def _local_attention(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    """Softmax attention over each token's neighbours inside the image. A prefix token sees itself alone."""
    shares = local_shares(q, k, settings).to(v.dtype).unsqueeze(-1).unbind(0)
    values = _neighbours(v, settings)
    y = shares[0] * values[0]
    for tap in range(1, len(values)):
        y = torch.addcmul(y, shares[tap], values[tap])
    y, prefix = y.flatten(2, -2), settings.num_prefix_tokens
    return y if prefix == 0 else torch.cat([v[:, :, :prefix], y], dim=2)


def local_shares(q: Tensor, k: Tensor, settings: Settings) -> Tensor:
    """`(places, batch, h, *grid)`: the weight of each place in a token's window, in row-major order."""
    mask = settings.mask
    real = torch.ones_like(q[:1, :1, :, :1]) if mask is None else mask[:, None, :, None].to(q.dtype)
    inside = _neighbours(real, settings)
    inside[len(inside) // 2] = torch.ones_like(inside[0])  # or padding's softmax would be over nothing
    logits = _dots(_on_grid(q, settings), _neighbours(k, settings)) * q.shape[-1] ** -0.5
    return logits.masked_fill(torch.stack(inside).squeeze(-1) == 0, -math.inf).softmax(0)


@replaced_by(lambda q, keys: WideDots.apply(q, *keys), when=lambda q, _: q.dtype in HALVES)
def _dots(queries: Tensor, keys: list[Tensor]) -> Tensor:
    return torch.stack([(queries * key).sum(-1) for key in keys])


def _on_grid(x: Tensor, settings: Settings) -> Tensor:
    """`(batch, h, *grid, d)`, without the prefix tokens."""
    grid = [settings.height, settings.width]
    if settings.depth != 1:
        grid = [settings.depth, settings.height // settings.depth, settings.width]
    return x[:, :, settings.num_prefix_tokens :].unflatten(2, grid)


def _neighbours(x: Tensor, settings: Settings) -> list[Tensor]:
    """A shifted view of the grid's tokens for each place in the window, zero outside the grid."""
    image, window = _on_grid(x, settings), settings.local_window
    views = [F.pad(image, [0, 0] + [window // 2] * (2 * (image.ndim - 3)))]
    for axis in range(2, image.ndim - 1):
        shifted: list[Tensor] = []
        for view in views:
            for offset in range(window):
                shifted.append(view.narrow(axis, offset, image.shape[axis]))
        views = shifted
    return views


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
    return _after_prefix(y.permute(0, 2, 3, 1).flatten(1, 2), num_prefix_tokens)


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
    return _after_prefix(tokens.flatten(2), num_prefix_tokens)


def _after_prefix(cells: Tensor, num_prefix_tokens: int) -> Tensor:
    return cells if num_prefix_tokens == 0 else F.pad(cells, (0, 0, num_prefix_tokens, 0))
