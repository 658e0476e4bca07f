"""The key table and the feature map φ. Their norms span every head, so a tile holds whole tokens.

With t = u / max(u):  φ = tᵖ ‖u‖ / ‖tᵖ‖.
"""

import triton
import triton.language as tl

from lisa_models.ops.triton.tiles import EPSILON, kernel, load_rows, load_vector, split_range, store_rows


@triton.jit
def _inverse_softplus(scale, C: tl.constexpr, PADDED_C: tl.constexpr):
    """1 / softplus(scale), and 0 in the padding."""
    s = load_vector(scale, C, PADDED_C)
    small = tl.exp(-tl.abs(s))
    softplus = tl.maximum(s, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.where(tl.arange(0, PADDED_C)[None, :] < C, 1 / softplus, 0.0)


@triton.jit
def _power(t, POWER: tl.constexpr):
    result = tl.full(t.shape, 1.0, tl.float32)
    for _ in tl.static_range(POWER):
        result *= t
    return result


@triton.jit
def _floored(x):
    return tl.where(x < 0, 0.0, x) + EPSILON  # unlike tl.maximum, this lets a NaN through


@triton.jit
def _focus(x, inverse_scale, POWER: tl.constexpr):
    """t, 1 / max(u), ‖t‖² and ‖u‖ / ‖tᵖ‖."""
    u = _floored(x) * inverse_scale
    largest = tl.max(u, 1, keep_dims=True)
    inverse_max = 1 / largest
    t = u * inverse_max
    powered = _power(t, POWER)
    squares = tl.sum(t * t, 1, keep_dims=True)
    return t, inverse_max, squares, largest * tl.sqrt(squares / tl.sum(powered * powered, 1, keep_dims=True))


@triton.jit
def _mapped(x, inverse_scale, POWER: tl.constexpr):
    t, _, _, length = _focus(x, inverse_scale, POWER)
    return _power(t, POWER) * length


@triton.jit
def _raw_keys(
    row, key_pos, key_pos_prefix, first, rows, valid, prefix, C: tl.constexpr, PADDED_C: tl.constexpr
):
    k = load_rows(row + C, rows, valid, 3 * C, C, PADDED_C).to(tl.float32)
    if key_pos is not None:
        on_grid = first + rows >= prefix
        k += load_rows(key_pos + (first - prefix).to(tl.int64) * C, rows, valid & on_grid, C, C, PADDED_C)
        if key_pos_prefix is not None:
            k += load_rows(key_pos_prefix + first * C, rows, valid & ~on_grid, C, C, PADDED_C)
    return k


@kernel
def map_features(
    qkv, key_pos, key_pos_prefix, scale, features, partial_z, tokens, prefix, splits,
    C: tl.constexpr, PADDED_C: tl.constexpr, POWER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write `features`, and this split's share of z = Σ φ(k)."""
    program = tl.program_id(0).to(tl.int64)
    begin, end = split_range(tokens, tl.program_id(0) % splits, splits, BLOCK)
    rows = tl.arange(0, BLOCK)
    if scale is not None:
        inverse_scale = _inverse_softplus(scale, C, PADDED_C)
    total = tl.zeros((BLOCK, PADDED_C), tl.float32)
    for offset in range(0, end - begin, BLOCK):
        first = begin + offset
        valid, token = first + rows < end, program // splits * tokens + first
        q = load_rows(qkv + token * 3 * C, rows, valid, 3 * C, C, PADDED_C).to(tl.float32)
        k = _raw_keys(qkv + token * 3 * C, key_pos, key_pos_prefix, first, rows, valid, prefix, C, PADDED_C)
        if scale is not None:
            q, k = _mapped(q, inverse_scale, POWER), _mapped(k, inverse_scale, POWER)
        rounded_k = k.to(features.dtype.element_ty)  # z sums what later kernels read, so rows of S sum to 1
        store_rows(features + token * 2 * C, rows, valid, q, 2 * C, C)
        store_rows(features + token * 2 * C + C, rows, valid, rounded_k, 2 * C, C)
        if partial_z is not None:
            total += tl.where(valid[:, None], rounded_k.to(tl.float32), 0.0)
    if partial_z is not None:
        columns = tl.arange(0, PADDED_C)
        tl.store(partial_z + program * C + columns, tl.sum(total, 0), columns < C)


@triton.jit
def _unmapped(x, grad, inverse_scale, POWER: tl.constexpr):
    """The gradients of x and of 1 / softplus(scale).

    With a = 1 / max(u), b = ‖u‖ / ‖tᵖ‖ and s = a (dφ · φ) / ‖t‖²:  du = s t + p a b tᵖ⁻¹ (dφ − s a φ).
    """
    t, a, squares, b = _focus(x, inverse_scale, POWER)
    lower = _power(t, POWER - 1) * (a * b)
    s = tl.sum(grad * lower * t, 1, keep_dims=True) / squares
    grad_u = s * t + POWER * lower * (grad - s * lower * t)
    return tl.where(x <= 0, 0.0, grad_u * inverse_scale), grad_u * _floored(x)


@kernel
def map_features_backward(
    qkv, key_pos, key_pos_prefix, scale, grad_features, grad_z, grad_qkv, partial_grad_scale,
    tokens, prefix, splits,
    C: tl.constexpr, PADDED_C: tl.constexpr, POWER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the gradients of q and k, and this split's share of the scale's."""
    program = tl.program_id(0).to(tl.int64)
    begin, end = split_range(tokens, tl.program_id(0) % splits, splits, BLOCK)
    rows = tl.arange(0, BLOCK)
    if scale is not None:
        inverse_scale = _inverse_softplus(scale, C, PADDED_C)
    total = tl.zeros((BLOCK, PADDED_C), tl.float32)
    for offset in range(0, end - begin, BLOCK):
        first = begin + offset
        valid, token = first + rows < end, program // splits * tokens + first
        grad_q = load_rows(grad_features + token * 2 * C, rows, valid, 2 * C, C, PADDED_C).to(tl.float32)
        grad_k = load_rows(grad_features + token * 2 * C + C, rows, valid, 2 * C, C, PADDED_C).to(tl.float32)
        if grad_z is not None:
            grad_k += tl.where(valid[:, None], load_vector(grad_z + program // splits * C, C, PADDED_C), 0.0)
        if scale is not None:
            q = load_rows(qkv + token * 3 * C, rows, valid, 3 * C, C, PADDED_C).to(tl.float32)
            k = _raw_keys(
                qkv + token * 3 * C, key_pos, key_pos_prefix, first, rows, valid, prefix, C, PADDED_C
            )
            grad_q, from_q = _unmapped(q, grad_q, inverse_scale, POWER)
            grad_k, from_k = _unmapped(k, grad_k, inverse_scale, POWER)
            total += from_q + from_k
        store_rows(grad_qkv + token * 3 * C, rows, valid, grad_q, 3 * C, C)
        store_rows(grad_qkv + token * 3 * C + C, rows, valid, grad_k, 3 * C, C)
    if scale is not None:
        slope = -inverse_scale * inverse_scale * tl.sigmoid(load_vector(scale, C, PADDED_C))
        columns = tl.arange(0, PADDED_C)[None, :]
        tl.store(
            partial_grad_scale + program * C + columns, tl.sum(total, 0, keep_dims=True) * slope, columns < C
        )
