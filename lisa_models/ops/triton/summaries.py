"""The sums over tokens and the d × d walk. Each split writes its own partial sum, so nothing is atomic."""

import triton
import triton.language as tl

from lisa_models.ops.triton.tiles import (
    add_to_rows,
    head_state,
    kernel,
    load_rows,
    load_vector,
    locate,
    product,
    reciprocal_normaliser,
    split_range,
    square,
    store_rows,
)


@triton.jit
def _sum_splits(first, splits, STRIDE: tl.constexpr, PAD: tl.constexpr):
    total = tl.zeros((PAD, PAD), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(first + split * STRIDE + square(PAD))
    return total


@kernel
def summarise(
    qkv, features, partial_z, state, partial_sums, tokens, splits, key_splits,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Write z, and this split's share of KᵀV and KᵀQ̃."""
    C: tl.constexpr = HEADS * D
    DTYPE: tl.constexpr = features.dtype.element_ty
    image, split, head = locate(tl.program_id(0), splits, HEADS)
    rows = tl.arange(0, BLOCK)
    shares = tl.zeros((BLOCK, PAD), tl.float32)
    for part in range(0, key_splits, BLOCK):
        shares += load_rows(
            partial_z + (image * key_splits + part) * C + head * D, rows, part + rows < key_splits, C, D, PAD
        )
    z = tl.sum(shares, 0)
    if split == 0:
        tl.store(head_state(state, image * HEADS + head, HOPS, PAD) + tl.arange(0, PAD), z)

    summary, core = tl.zeros((PAD, PAD), tl.float32), tl.zeros((PAD, PAD), tl.float32)
    begin, end = split_range(tokens, split, splits, BLOCK)
    for first in range(begin, end, BLOCK):
        valid, token = first + rows < end, image * tokens + first
        k = tl.trans(load_rows(features + token * 2 * C + C + head * D, rows, valid, 2 * C, D, PAD))
        v = load_rows(qkv + token * 3 * C + 2 * C + head * D, rows, valid, 3 * C, D, PAD)
        summary = product(k, v, summary, DTYPE, PRECISION)
        if HOPS > 2:
            q = load_rows(features + token * 2 * C + head * D, rows, valid, 2 * C, D, PAD)
            core = product(k, q * reciprocal_normaliser(q, z[None, :])[:, None], core, DTYPE, PRECISION)
    to = partial_sums + tl.program_id(0).to(tl.int64) * (2 * PAD * PAD) + square(PAD)
    tl.store(to, summary)
    tl.store(to + PAD * PAD, core)


@kernel
def walk(
    partial_sums,
    state,
    splits,
    HEADS: tl.constexpr,
    PAD: tl.constexpr,
    HOPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write Zₜ = A Zₜ₋₁ and A."""
    SIZE: tl.constexpr = PAD * PAD
    image, _, head = locate(tl.program_id(0), 1, HEADS)
    first = partial_sums + (image * splits * HEADS + head) * 2 * SIZE
    to = head_state(state, image * HEADS + head, HOPS, PAD) + PAD + square(PAD)
    summary = _sum_splits(first, splits, HEADS * 2 * SIZE, PAD)
    tl.store(to, summary)
    if HOPS > 2:
        core = _sum_splits(first + SIZE, splits, HEADS * 2 * SIZE, PAD)
        tl.store(to + (HOPS - 1) * SIZE, core)
        for hop in range(2, HOPS):
            summary = product(core, summary, None, tl.float32, PRECISION)
            tl.store(to + (hop - 1) * SIZE, summary)


@triton.jit
def _outer_sum(
    left, right, weights, begin, end, LEFT_STRIDE: tl.constexpr, RIGHT_STRIDE: tl.constexpr,
    D: tl.constexpr, PAD: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Σᵢ weightᵢ leftᵢᵀ rightᵢ; `weights` may be None."""
    rows, total = tl.arange(0, BLOCK), tl.zeros((PAD, PAD), tl.float32)
    for offset in range(0, end - begin, BLOCK):
        first = (begin + offset).to(tl.int64)
        valid = first + rows < end
        a = load_rows(left + first * LEFT_STRIDE, rows, valid, LEFT_STRIDE, D, PAD)
        b = load_rows(right + first * RIGHT_STRIDE, rows, valid, RIGHT_STRIDE, D, PAD)
        if weights is not None:
            a = a * tl.load(weights + first + rows, valid, other=0.0)[:, None]
        total = product(tl.trans(a), b, total, left.dtype.element_ty, PRECISION)
    return total


@kernel
def sum_gradients(
    features, grad_y, grad_hidden, hop_planes, partial_grad_summaries, partial_grad_fc1, tokens, splits,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One d × d sum per program: the gradient of a summary Zₜ, or of a half of the gate's first layer."""
    C: tl.constexpr = HEADS * D
    JOBS: tl.constexpr = HOPS - 1 + 2 * (grad_hidden is not None)
    program, job = tl.program_id(0) // JOBS, tl.program_id(0) % JOBS
    image, split, head = locate(program, splits, HEADS)
    begin, end = split_range(tokens, split, splits, BLOCK)
    q, column = features + image * tokens * 2 * C + head * D, image * tokens * C + head * D
    if job < HOPS - 1:
        weights = hop_planes + ((image * HEADS + head) * (HOPS + 1) + job + 1) * tokens
        total = _outer_sum(q, grad_y + column, weights, begin, end, 2 * C, C, D, PAD, PRECISION, BLOCK)
        tl.store(
            partial_grad_summaries + (program.to(tl.int64) * (HOPS - 1) + job) * PAD * PAD + square(PAD),
            total,
        )
    elif grad_hidden is not None:
        half, rows = job - (HOPS - 1), tl.arange(0, PAD)
        total = _outer_sum(
            grad_hidden + column, q + half * C, None, begin, end, C, 2 * C, D, PAD, PRECISION, BLOCK
        )
        store_rows(
            partial_grad_fc1 + program.to(tl.int64) * 2 * D * D + half * D, rows, rows < D, total, 2 * D, D
        )


@kernel
def walk_backward(
    partial_grad_summaries, state, grad_sums, splits,
    HEADS: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Write the gradients of KᵀV and of A = KᵀQ̃."""
    SIZE: tl.constexpr = PAD * PAD
    STRIDE: tl.constexpr = HEADS * (HOPS - 1) * SIZE
    image, _, head = locate(tl.program_id(0), 1, HEADS)
    first = partial_grad_summaries + (image * splits * HEADS + head) * (HOPS - 1) * SIZE
    matrices = head_state(state, image * HEADS + head, HOPS, PAD) + PAD + square(PAD)
    grad = _sum_splits(first + (HOPS - 2) * SIZE, splits, STRIDE, PAD)
    grad_core = tl.zeros((PAD, PAD), tl.float32)
    for step in range(HOPS - 2):
        earlier = HOPS - 3 - step
        grad_core = product(
            grad, tl.trans(tl.load(matrices + earlier * SIZE)), grad_core, tl.float32, PRECISION
        )
        direct = _sum_splits(first + earlier * SIZE, splits, STRIDE, PAD)
        grad = product(tl.trans(tl.load(matrices + (HOPS - 1) * SIZE)), grad, direct, tl.float32, PRECISION)
    to = grad_sums + (image * HEADS + head) * 2 * SIZE + square(PAD)
    tl.store(to, grad)
    tl.store(to + SIZE, grad_core)


@kernel
def summarise_backward(
    qkv, features, state, grad_sums, hop_planes, grad_features, grad_qkv, partial_grad_z, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Carry `grad_sums` back to the tokens, and every gradient of q̃ back through its normaliser."""
    C: tl.constexpr = HEADS * D
    DTYPE: tl.constexpr = features.dtype.element_ty
    image, tile, head = locate(tl.program_id(0), tl.cdiv(tokens, BLOCK), HEADS)
    rows, token, image_head = tl.arange(0, BLOCK), image * tokens + tile * BLOCK, image * HEADS + head
    valid = tile * BLOCK + rows < tokens
    query, value = token * 2 * C + head * D, token * 3 * C + 2 * C + head * D
    q = load_rows(features + query, rows, valid, 2 * C, D, PAD)
    k = load_rows(features + query + C, rows, valid, 2 * C, D, PAD)
    v = load_rows(qkv + value, rows, valid, 3 * C, D, PAD)
    z = load_vector(head_state(state, image_head, HOPS, PAD), PAD, PAD)
    grad_product = tl.load(
        hop_planes + (image_head * (HOPS + 1) + HOPS) * tokens + tile * BLOCK + rows, valid, other=0.0
    )

    grad_summary = tl.load(grad_sums + image_head * 2 * PAD * PAD + square(PAD)).to(DTYPE)
    store_rows(grad_qkv + value, rows, valid, product(k, grad_summary, None, DTYPE, PRECISION), 3 * C, D)
    grad_k = product(v, tl.trans(grad_summary), None, DTYPE, PRECISION)
    grad_q = tl.zeros((BLOCK, PAD), tl.float32)
    if HOPS > 2:
        grad_core = tl.load(grad_sums + (image_head * 2 + 1) * PAD * PAD + square(PAD)).to(DTYPE)
        reciprocal = reciprocal_normaliser(q, z)[:, None]
        grad_k = product(q * reciprocal, tl.trans(grad_core), grad_k, DTYPE, PRECISION)
        grad_q = product(k, grad_core, None, DTYPE, PRECISION) * reciprocal
        grad_product -= tl.sum(grad_q * (q * reciprocal), 1)
    add_to_rows(grad_features + query + C, rows, valid, grad_k, 2 * C, D)
    add_to_rows(grad_features + query, rows, valid, grad_q + grad_product[:, None] * z, 2 * C, D)
    columns = tl.arange(0, PAD)
    share = tl.sum(grad_product[:, None] * q, 0)
    tl.store(partial_grad_z + tl.program_id(0).to(tl.int64) * D + columns, share, columns < D)
