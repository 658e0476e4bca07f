"""The key table and the feature map φ, which is never stored.

With t = u / max(u), φ = tᵖ ‖u‖ / ‖tᵖ‖. Those norms span every head, so one kernel that sees whole tokens
folds them into a number c for each query and key. From it any head gets its own φ = (c u)ᵖ.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lisa_models.ops.lisa import operands
from lisa_models.ops.lisa.triton.tiles import finished, load_at, load_rows, load_vector

EPSILON = tl.constexpr(operands.EPSILON)


class Tokens(NamedTuple):
    """Pointers to one image's first token, at one head's first channel."""

    qkv: tl.tensor
    key_pos: tl.tensor
    key_pos_prefix: tl.tensor
    inverse_scale: tl.tensor
    norms: tl.tensor  # c, for the query and then the key of each token
    prefix: tl.tensor


@triton.jit
def open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L: tl.constexpr):
    first, channel = image * tokens, head * L.D
    qkv += first * (3 * L.C) + channel
    return Tokens(
        qkv, key_pos + channel, key_pos_prefix + channel, vectors + channel, norms + first * 2, prefix
    )


@triton.jit
def table_rows(key_pos, key_pos_prefix, index, prefix, L: tl.constexpr):
    cell = (index - prefix).to(tl.int64)
    return tl.where(index < prefix, key_pos_prefix + index.to(tl.int64) * L.C, key_pos + cell * L.C)


@triton.jit
def raw(source, index, valid, KEY: tl.constexpr, WIDTH: tl.constexpr, PAD: tl.constexpr, L: tl.constexpr):
    """q, or k with the table added, in fp32."""
    x = load_rows(source.qkv + KEY * L.C, index, valid, 3 * L.C, WIDTH, PAD).to(tl.float32)
    if KEY == 1 and L.TABLE:
        rows = table_rows(source.key_pos, source.key_pos_prefix, index, source.prefix, L)
        x += load_at(rows, valid, WIDTH, PAD).to(tl.float32)
    return x


@triton.jit
def _power(t, POWER: tl.constexpr):
    result = tl.full(t.shape, 1.0, tl.float32)
    for _ in tl.static_range(POWER):
        result *= t
    return result


@triton.jit
def _floored(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) + EPSILON


@triton.jit
def mapped(x, inverse_scale, norm, L: tl.constexpr):
    return _power(_floored(x) * inverse_scale * norm[:, None], L.POWER)


@triton.jit
def _features(source, index, valid, KEY: tl.constexpr, L: tl.constexpr):
    x = raw(source, index, valid, KEY, L.D, L.PAD, L)
    if L.POWER > 0:
        norm = tl.load(source.norms + index.to(tl.int64) * 2 + KEY, valid, other=0.0)
        x = mapped(x, load_vector(source.inverse_scale, L.D, L.PAD), norm, L)
    return finished(x, L)


@triton.jit
def queries(source, index, valid, L: tl.constexpr):
    """φ(q) of one head. Like keys and values, it is zero in the padding and where not `valid`."""
    return _features(source, index, valid, 0, L)


@triton.jit
def keys(source, index, valid, L: tl.constexpr):
    return _features(source, index, valid, 1, L)


@triton.jit
def values(source, index, valid, L: tl.constexpr):
    return load_rows(source.qkv + 2 * L.C, index, valid, 3 * L.C, L.D, L.PAD)


@triton.jit
def _focus(x, inverse_scale, L: tl.constexpr):
    """t, 1 / max(u), ‖t‖² and ‖u‖ / ‖tᵖ‖, for whole tokens."""
    u = _floored(x) * inverse_scale
    largest = tl.max(u, 1)
    inverse_max = 1 / largest
    t = u * inverse_max[:, None]
    powered = _power(t, L.POWER)
    squares = tl.sum(t * t, 1)
    return t, inverse_max, squares, largest * tl.sqrt(squares / tl.sum(powered * powered, 1))


@triton.jit
def norm_of(x, inverse_scale, L: tl.constexpr):
    """c, for whole tokens."""
    _, inverse_max, _, length = _focus(x, inverse_scale, L)
    return tl.exp2(tl.log2(length) / L.POWER) * inverse_max


@triton.jit
def unmapped(x, grad, inverse_scale, L: tl.constexpr):
    """The gradients of x and of 1 / softplus(scale), for whole tokens.

    With a = 1 / max(u), b = ‖u‖ / ‖tᵖ‖ and s = a (dφ · φ) / ‖t‖²:  du = s t + p a b tᵖ⁻¹ (dφ − s a φ).
    """
    t, a, squares, b = _focus(x, inverse_scale, L)
    lower = _power(t, L.POWER - 1) * (a * b)[:, None]
    s = (tl.sum(grad * lower * t, 1) / squares)[:, None]
    grad_u = s * t + L.POWER * lower * (grad - s * lower * t)
    return tl.where(x <= 0, 0.0, grad_u * inverse_scale), grad_u * _floored(x)
