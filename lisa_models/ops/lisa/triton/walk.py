"""The gate and the walk, for a tile of one head.

With Z = KᵀV and the core A = KᵀQ̃, Sᵗ v = q̃ Aᵗ⁻¹ Z. A tile takes its own queries through A, by Horner's rule.
That costs as many products as reading each Aᵗ⁻¹ Z would, and needs no kernel to form them.
"""

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton.features import EPSILON
from lisa_models.ops.lisa.triton.tiles import (
    HOP_PAD,
    dense,
    finished,
    load_matrix,
    load_rows,
    load_vector,
    operand,
    product,
)


@triton.jit
def summary(summaries, image_head, TRANSPOSED: tl.constexpr, L: tl.constexpr):
    """Z, or its gradient."""
    return load_matrix(summaries + image_head * (L.SUMMARIES * L.PAD * L.PAD), L.PAD, L.PAD, TRANSPOSED)


@triton.jit
def core(summaries, image_head, TRANSPOSED: tl.constexpr, L: tl.constexpr):
    """A, or its gradient."""
    return summary(summaries + L.PAD * L.PAD, image_head, TRANSPOSED, L)


@triton.jit
def store_sums(first, second, totals, partial, part, is_whole, L: tl.constexpr):
    """A split's share of Z and A, or of their gradients. One that `is_whole` saves the launch of `add_up`."""
    at = part * (L.SUMMARIES * L.PAD * L.PAD) + dense(L.PAD, L.PAD)
    if is_whole:
        tl.store(totals + at, first)
        if L.SUMMARIES > 1:
            tl.store(totals + at + L.PAD * L.PAD, second)
    else:
        tl.store(partial + at, first)
        if L.SUMMARIES > 1:
            tl.store(partial + at + L.PAD * L.PAD, second)


@triton.jit
def key_sum(z, image_head, L: tl.constexpr):
    return load_vector(z + image_head * L.PAD, L.PAD, L.PAD)


@triton.jit
def reciprocal_normaliser(q, z):
    return 1 / (tl.sum(q.to(tl.float32) * z, 1) + EPSILON)


@triton.jit
def of_hop(weights, hop):
    """One column of a tile that has a column for each hop."""
    return tl.sum(tl.where(tl.arange(0, weights.shape[1])[None, :] == hop, weights, 0.0), 1)


@triton.jit
def add_readouts(out, q, weights, z, summaries, image_head, L: tl.constexpr):
    """out + Σₜ wₜ Sᵗ v, over the hops after the first."""
    wide_q = q.to(tl.float32)
    weights *= reciprocal_normaliser(q, key_sum(z, image_head, L))[:, None]
    total = of_hop(weights, L.HOPS - 1)[:, None] * wide_q
    for step in range(L.HOPS - 2):
        total = product(total, core(summaries, image_head, False, L), None, L)
        total += of_hop(weights, L.HOPS - 2 - step)[:, None] * wide_q
    return product(total, summary(summaries, image_head, False, L), out, L)


@triton.jit
def load_hops(planes, tokens, index, valid, L: tl.constexpr):
    """A tile with a column for each hop, from as many planes."""
    hops = tl.arange(0, HOP_PAD)[None, :]
    at = planes + hops.to(tl.int64) * tokens + index[:, None]
    return tl.load(at, valid[:, None] & (hops < L.HOPS), other=0.0)


@triton.jit
def store_hops(planes, tokens, index, valid, x, L: tl.constexpr):
    hops = tl.arange(0, HOP_PAD)[None, :]
    tl.store(planes + hops.to(tl.int64) * tokens + index[:, None], x, valid[:, None] & (hops < L.HOPS))


@triton.jit
def load_hop(planes, tokens, index, valid, hop):
    """One hop's weights, as a column."""
    return tl.load(planes + tokens.to(tl.int64) * hop + index, valid, other=0.0)[:, None]


@triton.jit
def walked(
    x, planes, tokens, index, valid, first, summaries, image_head, BACK: tl.constexpr, L: tl.constexpr
):
    """Σₜ wₜ x Aᵗ⁻ᶠⁱʳˢᵗ over the hops from `first` on, with w from `planes`. BACK transposes A."""
    total = load_hop(planes, tokens, index, valid, L.HOPS - 1) * x
    if L.HOPS > 2:
        for step in range(L.HOPS - 1 - first):
            total = product(total, core(summaries, image_head, BACK, L), None, L)
            total += load_hop(planes, tokens, index, valid, L.HOPS - 2 - step) * x
    return total


@triton.jit
def fc1(gate, HALF: tl.constexpr, TRANSPOSED: tl.constexpr, L: tl.constexpr):
    """The half for q (0) or for k (1), as (hidden, input)."""
    return load_matrix(gate + HALF * L.PAD * L.PAD, L.PAD, L.PAD, TRANSPOSED)


@triton.jit
def fc2(gate, TRANSPOSED: tl.constexpr, L: tl.constexpr):
    return load_matrix(gate + 2 * L.PAD * L.PAD, HOP_PAD, L.PAD, TRANSPOSED)


@triton.jit
def hidden_layer(q, k, gate, vectors, L: tl.constexpr):
    hidden = product(k, fc1(gate, 1, True, L), product(q, fc1(gate, 0, True, L), None, L), L)
    return operand(tl.maximum(hidden + load_vector(vectors + L.BIASES_AT, L.PAD, L.PAD), 0.0), L)


@triton.jit
def hidden_gradient(hidden, grad_logits, gate, L: tl.constexpr):
    """Ahead of the ReLU."""
    return tl.where(
        hidden.to(tl.float32) > 0, product(finished(grad_logits, L), fc2(gate, False, L), None, L), 0.0
    )


@triton.jit
def gated_weights(q, k, gate, vectors, L: tl.constexpr):
    """β, padded with zeros to HOP_PAD."""
    logits = product(hidden_layer(q, k, gate, vectors, L), fc2(gate, True, L), None, L)
    logits += load_vector(vectors + L.BIASES_AT + L.PAD, HOP_PAD, HOP_PAD)
    logits = tl.where(tl.arange(0, HOP_PAD)[None, :] < L.HOPS, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def given_weights(hop_weights, first_token, index, valid, L: tl.constexpr):
    return load_rows(hop_weights + first_token * L.HOPS, index, valid, L.HOPS, L.HOPS, HOP_PAD).to(tl.float32)
