"""The gate and the read-outs: (1 − α) Σₜ βₜ q̃ Zₜ."""

import triton
import triton.language as tl

from lisa_models.ops.triton.tiles import (
    head_state,
    kernel,
    load_rows,
    load_vector,
    locate,
    product,
    reciprocal_normaliser,
    square,
    store_rows,
)

MAX_HOPS = tl.constexpr(16)  # the narrowest matrix that tensor cores take


@triton.jit
def _weight(
    start,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    D: tl.constexpr,
    PAD: tl.constexpr,
):
    rows = tl.arange(0, PADDED_ROWS)
    return load_rows(start, rows, rows < ROWS, STRIDE, D, PAD)


@triton.jit
def _gate(
    q,
    k,
    fc1_weight,
    fc1_bias,
    fc2_weight,
    fc2_bias,
    D: tl.constexpr,
    HOPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The hidden layer, and β padded with zeros to MAX_HOPS."""
    PAD: tl.constexpr = q.shape[1]
    hidden = product(
        q, tl.trans(_weight(fc1_weight, D, PAD, 2 * D, D, PAD).to(q.dtype)), None, q.dtype, PRECISION
    )
    hidden = product(
        k, tl.trans(_weight(fc1_weight + D, D, PAD, 2 * D, D, PAD).to(q.dtype)), hidden, q.dtype, PRECISION
    )
    hidden = tl.maximum(hidden + load_vector(fc1_bias, D, PAD), 0.0).to(q.dtype)
    logits = product(
        hidden, tl.trans(_weight(fc2_weight, HOPS, MAX_HOPS, D, D, PAD).to(q.dtype)), None, q.dtype, PRECISION
    )
    logits = tl.where(
        tl.arange(0, MAX_HOPS)[None, :] < HOPS, logits + load_vector(fc2_bias, HOPS, MAX_HOPS), -float("inf")
    )
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return hidden, weights * (1 / tl.sum(weights, 1, keep_dims=True))


@triton.jit
def _column(x, index):
    return tl.sum(tl.where(tl.arange(0, MAX_HOPS)[None, :] == index, x, 0.0), 1)


@triton.jit
def _global_share(alpha):
    share = 1.0
    if alpha is not None:
        share = 1 - tl.load(alpha).to(tl.float32)
    return share


@kernel
def read_out(
    qkv, features, state, fc1_weight, fc1_bias, fc2_weight, fc2_bias, hop_weights, alpha, y, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = HEADS * D
    image, tile, head = locate(tl.program_id(0), tl.cdiv(tokens, BLOCK), HEADS)
    rows, token, image_head = tl.arange(0, BLOCK), image * tokens + tile * BLOCK, image * HEADS + head
    valid = tile * BLOCK + rows < tokens
    q = load_rows(features + token * 2 * C + head * D, rows, valid, 2 * C, D, PAD)
    v = load_rows(qkv + token * 3 * C + 2 * C + head * D, rows, valid, 3 * C, D, PAD)
    if hop_weights is None:
        k = load_rows(features + token * 2 * C + C + head * D, rows, valid, 2 * C, D, PAD)
        _, beta = _gate(q, k, fc1_weight, fc1_bias, fc2_weight, fc2_bias, D, HOPS, PRECISION)
    else:
        beta = load_rows(
            hop_weights + (image_head * tokens + tile * BLOCK) * HOPS, rows, valid, HOPS, HOPS, MAX_HOPS
        )
    beta = beta.to(tl.float32) * _global_share(alpha)

    out = _column(beta, 0)[:, None] * v
    if HOPS > 1:
        z = head_state(state, image_head, HOPS, PAD)
        reciprocal = reciprocal_normaliser(q, load_vector(z, PAD, PAD))
        for hop in tl.static_range(1, HOPS):
            summary = tl.load(z + PAD + (hop - 1) * PAD * PAD + square(PAD))
            out += (_column(beta, hop) * reciprocal)[:, None] * product(q, summary, None, q.dtype, PRECISION)
    store_rows(y + token * C + head * D, rows, valid, out, C, D)


@kernel
def read_out_backward(
    qkv, features, state, fc1_weight, fc1_bias, fc2_weight, fc2_bias, hop_weights, alpha, grad_y,
    grad_features, grad_hidden, partial_grad_gate, grad_hop_weights, hop_planes, grad_alpha, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Start `grad_features`, and leave numbers per token in `hop_planes`, `(batch, h, T + 1, n)`.

    They are the weight of v, the weight of q Zₜ for each later hop, and the gradient of q · z.
    """
    C: tl.constexpr = HEADS * D
    image, tile, head = locate(tl.program_id(0), tl.cdiv(tokens, BLOCK), HEADS)
    rows, token, image_head = tl.arange(0, BLOCK), image * tokens + tile * BLOCK, image * HEADS + head
    valid, query, own = (
        tile * BLOCK + rows < tokens,
        token * 2 * C + head * D,
        image_head * tokens + tile * BLOCK,
    )
    q = load_rows(features + query, rows, valid, 2 * C, D, PAD)
    v = load_rows(qkv + token * 3 * C + 2 * C + head * D, rows, valid, 3 * C, D, PAD)
    grad = load_rows(grad_y + token * C + head * D, rows, valid, C, D, PAD)
    if hop_weights is None:
        k = load_rows(features + query + C, rows, valid, 2 * C, D, PAD)
        hidden, beta = _gate(q, k, fc1_weight, fc1_bias, fc2_weight, fc2_bias, D, HOPS, PRECISION)
    else:
        beta = load_rows(hop_weights + own * HOPS, rows, valid, HOPS, HOPS, MAX_HOPS).to(tl.float32)
    share, hops = _global_share(alpha), tl.arange(0, MAX_HOPS)[None, :]

    planes = hop_planes + image_head * (HOPS + 1) * tokens + tile * BLOCK + rows
    tl.store(planes, share * _column(beta, 0), valid)
    overlaps = tl.where(hops == 0, tl.sum(grad.to(tl.float32) * v, 1, keep_dims=True), 0.0)  # dy · Sᵗv
    grad_q, grad_k = tl.zeros((BLOCK, PAD), tl.float32), tl.zeros((BLOCK, PAD), tl.float32)
    if HOPS > 1:
        z = head_state(state, image_head, HOPS, PAD)
        reciprocal = reciprocal_normaliser(q, load_vector(z, PAD, PAD))
        grad_product = tl.zeros((BLOCK,), tl.float32)
        for hop in tl.static_range(1, HOPS):
            summary = tl.load(z + PAD + (hop - 1) * PAD * PAD + square(PAD)).to(q.dtype)
            projected = product(grad, tl.trans(summary), None, q.dtype, PRECISION)
            weight, overlap = share * _column(beta, hop) * reciprocal, tl.sum(projected * q, 1) * reciprocal
            tl.store(planes + hop * tokens, weight, valid)
            overlaps = tl.where(hops == hop, overlap[:, None], overlaps)
            grad_q += weight[:, None] * projected
            grad_product -= weight * overlap
        tl.store(planes + HOPS * tokens, grad_product, valid)
    mixed = tl.sum(beta * overlaps, 1)
    if grad_alpha is not None:
        tl.store(grad_alpha + own + rows, -mixed, valid)

    if hop_weights is None:
        grad_logits = share * beta * (overlaps - mixed[:, None])
        back = product(grad_logits, _weight(fc2_weight, HOPS, MAX_HOPS, D, D, PAD), None, q.dtype, PRECISION)
        back = tl.where(hidden > 0, back, 0.0)
        store_rows(grad_hidden + token * C + head * D, rows, valid, back, C, D)
        grad_q = product(back, _weight(fc1_weight, D, PAD, 2 * D, D, PAD), grad_q, q.dtype, PRECISION)
        grad_k = product(back, _weight(fc1_weight + D, D, PAD, 2 * D, D, PAD), None, q.dtype, PRECISION)
        # This tile's share of fc1's bias, fc2's weight and fc2's bias, end to end.
        to = partial_grad_gate + tl.program_id(0).to(tl.int64) * (D + HOPS * D + HOPS)
        columns, hop_rows = tl.arange(0, PAD), tl.arange(0, MAX_HOPS)
        tl.store(to + columns, tl.sum(back, 0), columns < D)
        grad_fc2 = product(tl.trans(grad_logits.to(q.dtype)), hidden, None, q.dtype, PRECISION)
        store_rows(to + D, hop_rows, hop_rows < HOPS, grad_fc2, D, D)
        tl.store(to + D + HOPS * D + hop_rows, tl.sum(grad_logits, 0), hop_rows < HOPS)
    else:
        store_rows(grad_hop_weights + own * HOPS, rows, valid, share * overlaps, HOPS, HOPS)
    store_rows(grad_features + query, rows, valid, grad_q, 2 * C, D)
    store_rows(grad_features + query + C, rows, valid, grad_k, 2 * C, D)
