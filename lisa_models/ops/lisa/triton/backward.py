"""The backward pass, which recomputes from `qkv`.

`weigh` leaves a few numbers for each token and head, and `sum_gradients` the d × d gradients. With those,
`gather` finishes each head's gradients in one visit, and `unmap` takes them through z and the feature map.
"""

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton import local, parameters, walk
from lisa_models.ops.lisa.triton.convolution import convolve
from lisa_models.ops.lisa.triton.features import keys, open_tokens, queries, raw, unmapped, values
from lisa_models.ops.lisa.triton.tiles import (
    HOP_PAD,
    cells,
    finished,
    kernel,
    load_rows,
    load_vector,
    locate_rectangle,
    locate_split,
    operand,
    product,
    store_rows,
    store_vector,
    zeros,
)


@triton.jit
def _overlaps(q, v, grad, z, summaries, image_head, L: tl.constexpr):
    """dy · Sᵗ v, with a column for each hop."""
    hops = tl.arange(0, HOP_PAD)[None, :]
    overlaps = tl.where(hops == 0, tl.sum(grad.to(tl.float32) * v.to(tl.float32), 1)[:, None], 0.0)
    if L.HOPS > 1:
        reciprocal = walk.reciprocal_normaliser(q, walk.key_sum(z, image_head, L))
        back = product(grad, walk.summary(summaries, image_head, True, L), None, L)
        overlaps = tl.where(hops == 1, (tl.sum(back * q.to(tl.float32), 1) * reciprocal)[:, None], overlaps)
        for hop in range(2, L.HOPS):
            back = product(back, walk.core(summaries, image_head, True, L), None, L)
            overlap = tl.sum(back * q.to(tl.float32), 1) * reciprocal
            overlaps = tl.where(hops == hop, overlap[:, None], overlaps)
    return overlaps


@kernel
def weigh(
    qkv, key_pos, key_pos_prefix, vectors, norms, gate, z, summaries, hop_weights, grad_y,
    planes, grad_hop_weights, partial_alpha,
    batch, height, width, prefix, L: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Write `planes`, the gradient of any given hop weights, and each program's share of α's."""
    image, head, _, tile = locate_rectangle(tl.program_id(0), batch, height, width, prefix, L)
    tokens, image_head = prefix + height * width, image * L.HEADS + head
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L)
    planes += image_head * L.PLANES * tokens
    index, valid, _, _ = cells(tile, tl.arange(0, L.BLOCK), 0, L)
    q = queries(source, index, valid, L)
    grad = load_rows(grad_y + image * tokens * L.C + head * L.D, index, valid, L.C, L.D, L.PAD)
    if L.WINDOW > 0:
        log_total, locally = local.statistics(q, grad, source, tile, valid, CHUNK, L)
        local.store_statistics(planes, tokens, index, valid, log_total, locally, L)
    if L.HOPS > 0:
        if L.GATED:
            beta = walk.gated_weights(q, keys(source, index, valid, L), gate, vectors, L)
        else:
            beta = walk.given_weights(hop_weights, image_head * tokens, index, valid, L)
        share = parameters.global_share(vectors, L)
        walk.store_hops(planes, tokens, index, valid, share * beta, L)
        overlaps = _overlaps(q, values(source, index, valid, L), grad, z, summaries, image_head, L)
        mixed = tl.sum(beta * overlaps, 1)
        if L.GATED:
            grad_logits = share * beta * (overlaps - mixed[:, None])
            walk.store_hops(planes + tokens.to(tl.int64) * L.HOPS, tokens, index, valid, grad_logits, L)
        else:
            grad_hop_weights += image_head * tokens * L.HOPS
            store_rows(grad_hop_weights, index, valid, share * overlaps, L.HOPS, L.HOPS)
        if L.ALPHA:
            slope = share * parameters.local_share(vectors, L) if L.ALPHA_IS_LOGIT else 1.0
            tl.store(partial_alpha + tl.program_id(0), slope * tl.sum(locally - mixed, 0))


@triton.jit
def _gate_gradients(q, k, gate, vectors, planes, tokens, index, valid, L: tl.constexpr):
    """The hidden layer, the logits' gradient and the hidden layer's."""
    hidden = walk.hidden_layer(q, k, gate, vectors, L)
    grad_logits = walk.load_hops(planes + tokens.to(tl.int64) * L.HOPS, tokens, index, valid, L)
    return hidden, grad_logits, walk.hidden_gradient(hidden, grad_logits, gate, L)


@triton.jit
def _sum_walk_gradients(
    source, grad_y, z, summaries, image_head, planes, tokens, begin, end, ROWS: tl.constexpr, L: tl.constexpr
):
    """The gradients of Z and A. A tile's result is Σₜ wₜ pₜ Z, with p₁ = q̃ and pₜ₊₁ = pₜ A."""
    grad_summary, grad_core = zeros(L.PAD, L.PAD), zeros(L.PAD, L.PAD)
    for first in range(begin, end, ROWS):
        index = first + tl.arange(0, ROWS)
        valid = index < end
        p = queries(source, index, valid, L)
        grad = load_rows(grad_y, index, valid, L.C, L.D, L.PAD)
        reciprocal = walk.reciprocal_normaliser(p, walk.key_sum(z, image_head, L))[:, None]
        mixed = walk.walked(
            p.to(tl.float32), planes, tokens, index, valid, 1, summaries, image_head, False, L
        )
        grad_summary = product(tl.trans(finished(mixed * reciprocal, L)), grad, grad_summary, L)
        if L.HOPS > 2:
            back = product(grad, walk.summary(summaries, image_head, True, L), None, L) * reciprocal
            for hop in range(2, L.HOPS - 1):
                grad_p = walk.walked(back, planes, tokens, index, valid, hop, summaries, image_head, True, L)
                grad_core = product(tl.trans(p), grad_p, grad_core, L)
                p = operand(product(p, walk.core(summaries, image_head, False, L), None, L), L)
            grad_p = walk.load_hop(planes, tokens, index, valid, L.HOPS - 1) * back
            grad_core = product(tl.trans(p), grad_p, grad_core, L)
    return grad_summary, grad_core


@triton.jit
def _sum_gate_gradients(
    source, gate, vectors, planes, tokens, begin, end, to, ROWS: tl.constexpr, L: tl.constexpr
):
    """The gradients of fc1's weight and bias and of fc2's, end to end."""
    for_q, for_k, grad_fc2 = zeros(L.PAD, L.PAD), zeros(L.PAD, L.PAD), zeros(HOP_PAD, L.PAD)
    grad_bias1, grad_bias2 = zeros(1, L.PAD), zeros(ROWS, HOP_PAD)
    for first in range(begin, end, ROWS):
        index = first + tl.arange(0, ROWS)
        valid = index < end
        q, k = queries(source, index, valid, L), keys(source, index, valid, L)
        hidden, grad_logits, back = _gate_gradients(q, k, gate, vectors, planes, tokens, index, valid, L)
        grad_bias1 += tl.sum(back, 0)[None, :]
        grad_bias2 += grad_logits
        grad_fc2 = product(tl.trans(finished(grad_logits, L)), hidden, grad_fc2, L)
        back = tl.trans(operand(back, L))
        for_q, for_k = product(back, q, for_q, L), product(back, k, for_k, L)
    rows, hops = tl.arange(0, L.PAD), tl.arange(0, HOP_PAD)
    store_rows(to, rows, rows < L.D, for_q, 2 * L.D, L.D)
    store_rows(to + L.D, rows, rows < L.D, for_k, 2 * L.D, L.D)
    to += 2 * L.D * L.D
    store_vector(to, tl.sum(grad_bias1, 0), L.D)
    store_rows(to + L.D, hops, hops < L.HOPS, grad_fc2, L.D, L.D)
    store_vector(to + L.D + L.HOPS * L.D, tl.sum(grad_bias2, 0), L.HOPS)


@kernel
def sum_gradients(
    qkv, key_pos, key_pos_prefix, vectors, norms, gate, z, summaries, grad_y, planes,
    grad_summaries, partial_summaries, partial_gate,
    batch, tokens, prefix, share, L: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each split has a program for the gradients of Z and A, and one for the gate's."""
    JOBS: tl.constexpr = 2 if L.GATED else 1
    image, head, part, begin, end = locate_split(tl.program_id(0) // JOBS, batch, tokens, share, L.HEADS)
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L)
    image_head = image * L.HEADS + head
    planes += image_head * L.PLANES * tokens
    if tl.program_id(0) % JOBS == 0:
        if L.HOPS > 1:
            grad = grad_y + image * tokens * L.C + head * L.D
            first, second = _sum_walk_gradients(
                source, grad, z, summaries, image_head, planes, tokens, begin, end, ROWS, L
            )
            walk.store_sums(first, second, grad_summaries, partial_summaries, part, share >= tokens, L)
    elif L.GATED:
        to = partial_gate + part * L.GATE_STRIDE
        _sum_gate_gradients(source, gate, vectors, planes, tokens, begin, end, to, ROWS, L)


@triton.jit
def _through_walk(
    q, k, grad, planes, tokens, index, valid, z, summaries, grad_summaries, image_head, L: tl.constexpr
):
    """The gradients of q and z, through the read-out, the core and the normaliser."""
    back = product(grad, walk.summary(summaries, image_head, True, L), None, L)
    grad_q = walk.walked(back, planes, tokens, index, valid, 1, summaries, image_head, True, L)
    if L.HOPS > 2:
        grad_q = product(k, walk.core(grad_summaries, image_head, False, L), grad_q, L)
    key_sum, wide_q = walk.key_sum(z, image_head, L), q.to(tl.float32)
    reciprocal = walk.reciprocal_normaliser(q, key_sum)
    grad_q *= reciprocal[:, None]
    along_z = -(tl.sum(grad_q * wide_q, 1) * reciprocal)[:, None]
    return grad_q + along_z * key_sum, tl.sum(along_z * wide_q, 0)


@kernel
def gather(
    qkv, key_pos, key_pos_prefix, vectors, norms, gate, z, summaries, grad_y, planes, grad_summaries,
    grad_features, grad_qkv, partial_z,
    batch, height, width, prefix, L: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Each rectangle has three programs, for the gradients of φ(q), φ(k) and v. One would spill registers."""
    job = tl.program_id(0) % 3
    image, head, number, tile = locate_rectangle(tl.program_id(0) // 3, batch, height, width, prefix, L)
    tokens, image_head = prefix + height * width, image * L.HEADS + head
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L)
    planes += image_head * L.PLANES * tokens
    grad_y += image * tokens * L.C + head * L.D
    grad_features += image * tokens * (2 * L.C) + head * L.D
    index, valid, _, _ = cells(tile, tl.arange(0, L.BLOCK), 0, L)
    share, total = parameters.local_share(vectors, L), zeros(L.BLOCK, L.PAD)

    if job == 0:
        q, k = queries(source, index, valid, L), keys(source, index, valid, L)
        grad = load_rows(grad_y, index, valid, L.C, L.D, L.PAD)
        if L.HOPS > 1:
            total, grad_z = _through_walk(
                q, k, grad, planes, tokens, index, valid, z, summaries, grad_summaries, image_head, L
            )
            store_vector(partial_z + number * L.C + head * L.D, grad_z, L.D)
        if L.GATED:
            back = _gate_gradients(q, k, gate, vectors, planes, tokens, index, valid, L)[2]
            total = product(back, walk.fc1(gate, 0, False, L), total, L)
        if L.WINDOW > 0:
            total = local.add_query_gradient(
                total, q, grad, share, source, tile, index, valid, planes, tokens, CHUNK, L
            )
        store_rows(grad_features, index, valid, total, 2 * L.C, L.D)
    elif job == 1:
        q, k = queries(source, index, valid, L), keys(source, index, valid, L)
        if L.GATED:
            back = _gate_gradients(q, k, gate, vectors, planes, tokens, index, valid, L)[2]
            total = product(back, walk.fc1(gate, 1, False, L), None, L)
        if L.HOPS > 2:
            reciprocal = walk.reciprocal_normaliser(q, walk.key_sum(z, image_head, L))
            grad_core = walk.core(grad_summaries, image_head, True, L)
            total = product(q.to(tl.float32) * reciprocal[:, None], grad_core, total, L)
        v = values(source, index, valid, L)
        if L.HOPS > 1:
            total = product(v, walk.summary(grad_summaries, image_head, True, L), total, L)
        if L.WINDOW > 0:
            total = local.add_key_gradient(total, k, v, share, source, grad_y, tile, planes, tokens, CHUNK, L)
        store_rows(grad_features + L.C, index, valid, total, 2 * L.C, L.D)
    else:
        k = keys(source, index, valid, L)
        if L.HOPS > 1:
            total = product(k, walk.summary(grad_summaries, image_head, False, L), None, L)
        if L.WINDOW > 0:
            total = local.add_value_gradient(total, k, share, source, grad_y, tile, planes, tokens, CHUNK, L)
        if L.HOPS > 0:
            own = tl.load(planes + index, valid, other=0.0)
            total += own[:, None] * load_rows(grad_y, index, valid, L.C, L.D, L.PAD).to(tl.float32)
        if L.SIZE > 0:
            total += convolve(grad_y, L.C, vectors, head, tile, True, L)
        grad_qkv += image * tokens * (3 * L.C) + 2 * L.C + head * L.D
        store_rows(grad_qkv, index, valid, total, 3 * L.C, L.D)


@kernel
def unmap(
    qkv, key_pos, key_pos_prefix, vectors, norms, scale, grad_features, grad_z, grad_qkv, partial_scale,
    batch, tokens, prefix, share, L: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write the gradients of q and k, and each split's share of the scale's."""
    image, _, part, begin, end = locate_split(tl.program_id(0), batch, tokens, share, 1)
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, 0, tokens, prefix, L)
    grad_features += image * tokens * (2 * L.C)
    grad_qkv += image * tokens * (3 * L.C)
    if L.POWER > 0:
        inverse_scale = load_vector(vectors, L.C, L.PADDED_C)
    total = zeros(ROWS, L.PADDED_C)
    for first in range(begin, end, ROWS):
        index = first + tl.arange(0, ROWS)
        valid = index < end
        for key in tl.static_range(2):
            grad = load_rows(grad_features + key * L.C, index, valid, 2 * L.C, L.C, L.PADDED_C).to(tl.float32)
            if key == 1 and L.HOPS > 1:
                grad += tl.where(valid[:, None], load_vector(grad_z + image * L.C, L.C, L.PADDED_C), 0.0)
            if L.POWER > 0:
                x = raw(source, index, valid, key, L.C, L.PADDED_C, L)
                grad, grad_inverse_scale = unmapped(x, grad, inverse_scale, L)
                total += grad_inverse_scale
            store_rows(grad_qkv + key * L.C, index, valid, grad, 3 * L.C, L.C)
    if L.POWER > 0:
        slope = -inverse_scale * inverse_scale * tl.sigmoid(load_vector(scale, L.C, L.PADDED_C))
        store_vector(partial_scale + part * L.C, tl.sum(total * slope, 0), L.C)
