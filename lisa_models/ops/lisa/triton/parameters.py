"""The small weights, laid out once for each call as the other kernels want to load them."""

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton.tiles import HOP_PAD, load_rows, load_vector, store_rows

STEP = tl.constexpr(1024)


@triton.jit
def inverse_softplus(scale, L: tl.constexpr):
    """1 / softplus(scale), and 0 in the padding."""
    s = load_vector(scale, L.C, L.PADDED_C)
    small = tl.exp(-tl.abs(s))
    softplus = tl.maximum(s, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.where(tl.arange(0, L.PADDED_C)[None, :] < L.C, 1 / softplus, 0.0)


@triton.jit
def lay_out_scale(vectors, scale, L: tl.constexpr):
    columns = tl.arange(0, L.PADDED_C)[None, :]
    tl.store(vectors + columns, inverse_softplus(scale, L), columns < L.BIASES_AT)


@triton.jit
def lay_out_gate(gate, vectors, fc1_weight, fc1_bias, fc2_weight, fc2_bias, L: tl.constexpr):
    """fc1's half for q, its half for k and fc2, one above the other and padded with zeros."""
    for first in range(0, L.PAD, HOP_PAD):
        rows = first + tl.arange(0, HOP_PAD)
        for half in tl.static_range(2):
            weight = load_rows(fc1_weight + half * L.D, rows, rows < L.D, 2 * L.D, L.D, L.PAD)
            store_rows(gate, half * L.PAD + rows, rows < L.PAD, weight.to(tl.float32), L.PAD, L.PAD)
    hops = tl.arange(0, HOP_PAD)
    fc2 = load_rows(fc2_weight, hops, hops < L.HOPS, L.D, L.D, L.PAD)
    store_rows(gate, 2 * L.PAD + hops, hops < HOP_PAD, fc2.to(tl.float32), L.PAD, L.PAD)
    biases = vectors + L.BIASES_AT
    tl.store(biases + tl.arange(0, L.PAD)[None, :], load_vector(fc1_bias, L.D, L.PAD))
    tl.store(biases + L.PAD + hops[None, :], load_vector(fc2_bias, L.HOPS, HOP_PAD))


@triton.jit
def lay_out_filters(vectors, conv_weight, conv_bias, L: tl.constexpr):
    """`(taps + 1, FILTERS)`, so that one tap's weights, or the bias, are one coalesced load."""
    TAPS: tl.constexpr = L.SIZE * L.SIZE
    for first in range(0, L.SHARES_AT - L.FILTERS_AT, STEP):
        at = first + tl.arange(0, STEP)
        tap, channel = at // L.FILTERS, at % L.FILTERS
        weight = tl.load(conv_weight + channel * TAPS + tap, tap < TAPS, other=0.0).to(tl.float32)
        bias = tl.load(conv_bias + channel, tap == TAPS, other=0.0).to(tl.float32)
        tl.store(vectors + L.FILTERS_AT + at, weight + bias, at < L.SHARES_AT - L.FILTERS_AT)


@triton.jit
def lay_out_shares(vectors, alpha, L: tl.constexpr):
    at = tl.arange(0, 4)
    shares = tl.full((4,), 1.0, tl.float32)
    if L.ALPHA:
        local = tl.load(alpha).to(tl.float32)
        if L.ALPHA_IS_LOGIT:
            local = 1 / (1 + tl.exp(-local))
        shares = tl.where(at == 0, 1 - local, local)
    tl.store(vectors + L.SHARES_AT + at, shares)


@triton.jit
def global_share(vectors, L: tl.constexpr):
    return tl.load(vectors + L.SHARES_AT)


@triton.jit
def local_share(vectors, L: tl.constexpr):
    return tl.load(vectors + L.SHARES_AT + 1)
