"""The local branch, as masked attention between a rectangle and its halo: itself and the border around it.

So the products run on tensor cores, and a key's features are computed once for a tile, not once for each
neighbour. The halo comes CHUNK tokens at a time, with a running softmax, so any window fits the registers.
Logits are in base 2.
"""

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton.features import keys, queries, values
from lisa_models.ops.lisa.triton.tiles import COLUMNS, cells, load_rows, product, zeros

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e38)  # finite, so that a chunk with no neighbour in it gives no NaN
FAR = tl.constexpr(1e4)


@triton.jit
def _places(tile, slots, REACH: tl.constexpr, AWAY: tl.constexpr, L: tl.constexpr):
    """`index` and `valid`, and places at which prefix tokens meet only themselves, and others nobody."""
    index, valid, row, column = cells(tile, slots, REACH, L)
    row = tl.where(tile.on_grid, row - tile.top, slots * L.WINDOW).to(tl.float32)
    return (
        index,
        valid,
        tl.where(valid, row, AWAY),
        tl.where(tile.on_grid, column - tile.left, 0).to(tl.float32),
    )


@triton.jit
def _chunk(tile, first, CHUNK: tl.constexpr, L: tl.constexpr):
    """Part of the halo: its `index` and `valid`, and which of it each token of the tile is near."""
    REACH: tl.constexpr = L.WINDOW // 2
    _, _, row, column = _places(tile, tl.arange(0, L.BLOCK), 0, FAR, L)
    index, valid, other_row, other_column = _places(tile, first + tl.arange(0, CHUNK), REACH, -FAR, L)
    apart = tl.maximum(
        tl.abs(row[:, None] - other_row[None, :]), tl.abs(column[:, None] - other_column[None, :])
    )
    return index, valid, apart <= REACH


@triton.jit
def _halo(L: tl.constexpr):
    return (COLUMNS + L.WINDOW - 1) * (L.BLOCK // COLUMNS + L.WINDOW - 1)


@triton.jit
def _logits(own, others, near, L: tl.constexpr):
    return tl.where(near, product(own, tl.trans(others), None, L) * (LOG2_E * L.D**-0.5), -float("inf"))


@triton.jit
def _softmax_step(logits, largest, total):
    """The chunk's terms, the factor for what came before, and the new maximum and total."""
    new_largest = tl.maximum(largest, tl.max(logits, 1))
    terms, factor = tl.exp2(logits - new_largest[:, None]), tl.exp2(largest - new_largest)
    return terms, factor, new_largest, total * factor + tl.sum(terms, 1)


@triton.jit
def _weights(logits, log_total):
    # Huge logits, computed again, can pass their own total by more than the exponent's range.
    return tl.exp2(tl.minimum(logits - log_total, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def attend(q, source, tile, valid, CHUNK: tl.constexpr, L: tl.constexpr):
    """Yl."""
    out, total = zeros(L.BLOCK, L.PAD), tl.zeros(valid.shape, tl.float32)
    largest = total + LOWEST
    for first in range(0, _halo(L), CHUNK):
        index, present, near = _chunk(tile, first, CHUNK, L)
        logits = _logits(q, keys(source, index, present, L), near, L)
        terms, factor, largest, total = _softmax_step(logits, largest, total)
        out = product(terms, values(source, index, present, L), out * factor[:, None], L)
    return out * (1 / tl.where(valid, total, 1.0))[:, None]


@triton.jit
def statistics(q, grad, source, tile, valid, CHUNK: tl.constexpr, L: tl.constexpr):
    """What the gradients need of each query: the logarithm of its softmax's total, and dy · Yl."""
    total = tl.zeros(valid.shape, tl.float32)
    largest, mixed = total + LOWEST, total
    for first in range(0, _halo(L), CHUNK):
        index, present, near = _chunk(tile, first, CHUNK, L)
        logits = _logits(q, keys(source, index, present, L), near, L)
        terms, factor, largest, total = _softmax_step(logits, largest, total)
        overlaps = product(grad, tl.trans(values(source, index, present, L)), None, L)
        mixed = mixed * factor + tl.sum(terms * overlaps, 1)
    total = tl.where(valid, total, 1.0)
    return largest + tl.log2(total), mixed / total


@triton.jit
def store_statistics(planes, tokens, index, valid, log_total, mixed, L: tl.constexpr):
    at = planes + tokens.to(tl.int64) * L.LOCAL_PLANE + index
    tl.store(at, log_total, valid)
    tl.store(at + tokens, mixed, valid)


@triton.jit
def _load_statistics(planes, tokens, index, valid, L: tl.constexpr):
    at = planes + tokens.to(tl.int64) * L.LOCAL_PLANE + index
    return tl.load(at, valid, other=0.0), tl.load(at + tokens, valid, other=0.0)


@triton.jit
def add_query_gradient(
    grad_q, q, grad, share, source, tile, index, valid, planes, tokens, CHUNK: tl.constexpr, L: tl.constexpr
):
    log_total, mixed = _load_statistics(planes, tokens, index, valid, L)
    for first in range(0, _halo(L), CHUNK):
        others, present, near = _chunk(tile, first, CHUNK, L)
        k = keys(source, others, present, L)
        weights = _weights(_logits(q, k, near, L), log_total[:, None]) * (share * L.D**-0.5)
        overlaps = product(grad, tl.trans(values(source, others, present, L)), None, L)
        grad_q = product(weights * (overlaps - mixed[:, None]), k, grad_q, L)
    return grad_q


@triton.jit
def add_key_gradient(
    grad_k, k, v, share, source, grad_y, tile, planes, tokens, CHUNK: tl.constexpr, L: tl.constexpr
):
    """From the queries that read these keys. Gathering needs no atomics."""
    for first in range(0, _halo(L), CHUNK):
        index, present, near = _chunk(tile, first, CHUNK, L)
        log_total, mixed = _load_statistics(planes, tokens, index, present, L)
        q = queries(source, index, present, L)
        weights = _weights(_logits(k, q, near, L), log_total[None, :]) * (share * L.D**-0.5)
        overlaps = product(v, tl.trans(load_rows(grad_y, index, present, L.C, L.D, L.PAD)), None, L)
        grad_k = product(weights * (overlaps - mixed[None, :]), q, grad_k, L)
    return grad_k


@triton.jit
def add_value_gradient(
    grad_v, k, share, source, grad_y, tile, planes, tokens, CHUNK: tl.constexpr, L: tl.constexpr
):
    for first in range(0, _halo(L), CHUNK):
        index, present, near = _chunk(tile, first, CHUNK, L)
        log_total, _ = _load_statistics(planes, tokens, index, present, L)
        logits = _logits(k, queries(source, index, present, L), near, L)
        grad = load_rows(grad_y, index, present, L.C, L.D, L.PAD)
        grad_v = product(_weights(logits, log_total[None, :]) * share, grad, grad_v, L)
    return grad_v
