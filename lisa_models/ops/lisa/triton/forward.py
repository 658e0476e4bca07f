"""The forward pass: three sweeps over the tokens, for z, for the d × d summaries and for the output."""

import triton.language as tl

from lisa_models.ops.lisa.triton import local, parameters, walk
from lisa_models.ops.lisa.triton.convolution import convolve
from lisa_models.ops.lisa.triton.features import keys, mapped, norm_of, open_tokens, queries, raw, values
from lisa_models.ops.lisa.triton.tiles import (
    cells,
    kernel,
    load_rows,
    locate_rectangle,
    locate_split,
    operand,
    product,
    store_rows,
    store_vector,
    zeros,
)


@kernel
def measure(
    qkv, key_pos, key_pos_prefix, vectors, norms, gate, partial_z,
    scale, fc1_weight, fc1_bias, fc2_weight, fc2_bias, alpha, conv_weight, conv_bias,
    batch, tokens, prefix, share, L: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write `norms`, and each split's share of z = Σ φ(k). The first program lays out the small weights."""
    if tl.program_id(0) == 0:
        parameters.lay_out_shares(vectors, alpha, L)
        if L.POWER > 0:
            parameters.lay_out_scale(vectors, scale, L)
        if L.GATED:
            parameters.lay_out_gate(gate, vectors, fc1_weight, fc1_bias, fc2_weight, fc2_bias, L)
        if L.SIZE > 0:
            parameters.lay_out_filters(vectors, conv_weight, conv_bias, L)
    else:
        image, _, part, begin, end = locate_split(tl.program_id(0) - 1, batch, tokens, share, 1)
        source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, 0, tokens, prefix, L)
        if L.POWER > 0:
            inverse_scale = parameters.inverse_softplus(scale, L)
        total = zeros(ROWS, L.PADDED_C)
        for first in range(begin, end, ROWS):
            index = first + tl.arange(0, ROWS)
            valid = index < end
            k = raw(source, index, valid, 1, L.C, L.PADDED_C, L)
            if L.POWER > 0:
                q = raw(source, index, valid, 0, L.C, L.PADDED_C, L)
                query_norm, key_norm = norm_of(q, inverse_scale, L), norm_of(k, inverse_scale, L)
                tl.store(source.norms + index.to(tl.int64) * 2, query_norm, valid)
                tl.store(source.norms + index.to(tl.int64) * 2 + 1, key_norm, valid)
                k = mapped(k, inverse_scale, tl.where(valid, key_norm, 0.0), L)
            total += operand(k, L).to(tl.float32)  # rounded as later kernels see it, so rows of S sum to 1
        if L.SUMMARIES > 0:
            store_vector(partial_z + part * L.C, tl.sum(total, 0), L.C)


@kernel
def summarise(
    qkv, key_pos, key_pos_prefix, vectors, norms, partial_z, z, summaries, partial_summaries,
    batch, tokens, prefix, share, key_splits, L: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write z, and each split's share of Z = KᵀV and A = KᵀQ̃. A lone split writes the totals."""
    image, head, part, begin, end = locate_split(tl.program_id(0), batch, tokens, share, L.HEADS)
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L)
    shares = zeros(ROWS, L.PAD)
    for first in range(0, key_splits, ROWS):
        splits = first + tl.arange(0, ROWS)
        start = partial_z + image * key_splits * L.C + head * L.D
        shares += load_rows(start, splits, splits < key_splits, L.C, L.D, L.PAD)
    key_sum = tl.sum(shares, 0)
    if begin == 0:
        store_vector(z + (image * L.HEADS + head) * L.PAD, key_sum, L.PAD)

    summary, core = zeros(L.PAD, L.PAD), zeros(L.PAD, L.PAD)
    for first in range(begin, end, ROWS):
        index = first + tl.arange(0, ROWS)
        valid = index < end
        k = tl.trans(keys(source, index, valid, L))
        summary = product(k, values(source, index, valid, L), summary, L)
        if L.HOPS > 2:
            q = queries(source, index, valid, L).to(tl.float32)
            core = product(k, q * walk.reciprocal_normaliser(q, key_sum[None, :])[:, None], core, L)
    walk.store_sums(summary, core, summaries, partial_summaries, part, share >= tokens, L)


@kernel
def read_out(
    qkv, key_pos, key_pos_prefix, vectors, norms, gate, z, summaries, hop_weights, y,
    batch, height, width, prefix, L: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Write y = α Yl + (1 − α) Σₜ βₜ Sᵗ v + dwc(v), in one visit to each rectangle of each head."""
    image, head, _, tile = locate_rectangle(tl.program_id(0), batch, height, width, prefix, L)
    tokens, image_head = prefix + height * width, image * L.HEADS + head
    source = open_tokens(qkv, key_pos, key_pos_prefix, vectors, norms, image, head, tokens, prefix, L)
    index, valid, _, _ = cells(tile, tl.arange(0, L.BLOCK), 0, L)
    q, out = queries(source, index, valid, L), zeros(L.BLOCK, L.PAD)
    if L.WINDOW > 0:
        out = local.attend(q, source, tile, valid, CHUNK, L) * parameters.local_share(vectors, L)
    if L.HOPS > 0:
        if L.GATED:
            weights = walk.gated_weights(q, keys(source, index, valid, L), gate, vectors, L)
        else:
            weights = walk.given_weights(hop_weights, image_head * tokens, index, valid, L)
        weights *= parameters.global_share(vectors, L)
        if L.HOPS > 1:
            out = walk.add_readouts(out, q, weights, z, summaries, image_head, L)
        out += walk.of_hop(weights, 0)[:, None] * values(source, index, valid, L).to(tl.float32)
    if L.SIZE > 0:
        out += convolve(source.qkv + 2 * L.C, 3 * L.C, vectors, head, tile, False, L)
    store_rows(y + image * tokens * L.C + head * L.D, index, valid, out, L.C, L.D)
