"""One softmax over a tile's window and the shared keys, which are read in place, a block at a time.

The backward pass recomputes the weights from each query's `log_sum`. Keys gather their gradients, so nothing
is atomic.
"""

import triton
import triton.language as tl

from lisa_models.ops.landmark.triton.addressing import (
    TILE,
    kernel,
    load_rows,
    locate,
    store_rows,
    tile_places,
    window_start,
    window_tokens,
)

NEVER = tl.constexpr(-float("inf"))  # the logit of a key that is not seen


@triton.jit
def _seen(
    k, v, bias, head, tile, first, height, width, shared, landmarks,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
    SHARED: tl.constexpr,
):  # fmt: skip
    """A block of shared keys or of the window's, with values, what is added to logits, and 1 on landmarks."""
    place = first + tl.arange(0, BLOCK)
    if SHARED:
        rows, valid = place, place < shared
        tiles = tl.cdiv(height, TILE) * tl.cdiv(width, TILE)
        added = tl.load(bias + (head * tiles + tile) * shared + place, valid, other=NEVER)
    else:
        rows, valid = window_tokens(tile, place, height, width, WINDOW)
        added = tl.where(valid, 0.0, NEVER)
    key, value = (
        load_rows(k, head, rows, valid, HEADS, D, PAD),
        load_rows(v, head, rows, valid, HEADS, D, PAD),
    )
    return key, value, added, tl.where(place < landmarks, 1.0 * SHARED, 0.0)


@kernel
def forward(
    q, keys, values, bias, y, share, log_sum, scale, height, width, shared, landmarks,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """`keys` and `values` each hold the grid's array and then the shared one."""
    head, tile = locate(tl.cdiv(height, TILE) * tl.cdiv(width, TILE))
    rows, columns = tile_places(tile, width)
    tokens, inside = rows * width + columns, (rows < height) & (columns < width)
    query = load_rows(q, head, tokens, inside, HEADS, D, PAD)
    largest, total = tl.full([TILE * TILE], NEVER, tl.float32), tl.zeros([TILE * TILE], tl.float32)
    mixed, part = tl.zeros([TILE * TILE, PAD], tl.float32), tl.zeros([TILE * TILE], tl.float32)
    for SHARED in tl.static_range(
        2
    ):  # the window first: its first key exists, so `largest` is finite at once
        for first in range(0, shared if SHARED else WINDOW * WINDOW, BLOCK):
            key, value, added, marks = _seen(
                keys[SHARED], values[SHARED], bias, head, tile, first, height, width, shared, landmarks,
                HEADS, D, PAD, BLOCK, WINDOW, SHARED,
            )  # fmt: skip
            logits = scale * tl.dot(query, tl.trans(key), input_precision=PRECISION) + added[None, :]
            top = tl.maximum(largest, tl.max(logits, 1))
            weights, shrink = tl.exp(logits - top[:, None]), tl.exp(largest - top)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], input_precision=PRECISION)
            largest, total = top, total * shrink + tl.sum(weights, 1)
            if SHARED:
                part = part * shrink + tl.sum(weights * marks[None, :], 1)
    store_rows(y, head, tokens, inside, mixed / total[:, None], HEADS, D)
    tl.store(share + head * height * width + tokens, part / total, inside)
    tl.store(log_sum + head * height * width + tokens, largest + tl.log(total), inside)


@kernel
def query_gradients(
    q, keys, values, bias, y, share, log_sum, grad_y, grad_share, grad_q, overlaps,
    scale, height, width, shared, landmarks,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Also leaves each query's `y · grad_y + share · grad_share` in `overlaps`, for the next two kernels."""
    head, tile = locate(tl.cdiv(height, TILE) * tl.cdiv(width, TILE))
    rows, columns = tile_places(tile, width)
    tokens, inside = rows * width + columns, (rows < height) & (columns < width)
    query = load_rows(q, head, tokens, inside, HEADS, D, PAD)
    upstream = load_rows(grad_y, head, tokens, inside, HEADS, D, PAD)
    overlap = tl.sum(upstream.to(tl.float32) * load_rows(y, head, tokens, inside, HEADS, D, PAD), 1)
    on_share = tl.load(grad_share + head * height * width + tokens, inside, other=0.0)
    overlap += on_share * tl.load(share + head * height * width + tokens, inside, other=0.0)
    normaliser = tl.load(log_sum + head * height * width + tokens, inside, other=float("inf"))
    grad = tl.zeros([TILE * TILE, PAD], tl.float32)
    for SHARED in tl.static_range(2):
        for first in range(0, shared if SHARED else WINDOW * WINDOW, BLOCK):
            key, value, added, marks = _seen(
                keys[SHARED], values[SHARED], bias, head, tile, first, height, width, shared, landmarks,
                HEADS, D, PAD, BLOCK, WINDOW, SHARED,
            )  # fmt: skip
            logits = scale * tl.dot(query, tl.trans(key), input_precision=PRECISION) + added[None, :]
            on_weights = tl.dot(upstream, tl.trans(value), input_precision=PRECISION)
            if SHARED:
                on_weights += on_share[:, None] * marks[None, :]
            on_logits = tl.exp(logits - normaliser[:, None]) * (on_weights - overlap[:, None])
            grad = tl.dot(on_logits.to(key.dtype), key, grad, input_precision=PRECISION)
    store_rows(grad_q, head, tokens, inside, scale * grad, HEADS, D)
    tl.store(overlaps + head * height * width + tokens, overlap, inside)


@triton.jit
def _from_tile(
    key, value, added, marks, grad_k, grad_v, q, grad_y, grad_share, log_sum, overlaps,
    scale, head, tile, height, width,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add what one tile's queries give to a block of keys and values."""
    rows, columns = tile_places(tile, width)
    tokens, inside = rows * width + columns, (rows < height) & (columns < width)
    query = load_rows(q, head, tokens, inside, HEADS, D, PAD)
    upstream = load_rows(grad_y, head, tokens, inside, HEADS, D, PAD)
    normaliser = tl.load(log_sum + head * height * width + tokens, inside, other=float("inf"))
    overlap = tl.load(overlaps + head * height * width + tokens, inside, other=0.0)
    logits = scale * tl.dot(key, tl.trans(query), input_precision=PRECISION) + added[:, None]
    weights = tl.exp(logits - normaliser[None, :])
    on_weights = tl.dot(value, tl.trans(upstream), input_precision=PRECISION)
    if marks is not None:
        on_share = tl.load(grad_share + head * height * width + tokens, inside, other=0.0)
        on_weights += marks[:, None] * on_share[None, :]
    on_logits = weights * (on_weights - overlap[None, :])
    return (
        tl.dot(on_logits.to(query.dtype), query, grad_k, input_precision=PRECISION),
        tl.dot(weights.to(upstream.dtype), upstream, grad_v, input_precision=PRECISION),
    )


@kernel
def key_gradients(
    q, k, v, log_sum, grad_y, overlaps, grad_k, grad_v, scale, height, width,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, WINDOW: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For one tile of the grid's keys, from every tile whose window meets it."""
    down, across = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    head, own = locate(down * across)
    rows, columns = tile_places(own, width)
    tokens, inside = rows * width + columns, (rows < height) & (columns < width)
    key, value = (
        load_rows(k, head, tokens, inside, HEADS, D, PAD),
        load_rows(v, head, tokens, inside, HEADS, D, PAD),
    )
    on_key, on_value = tl.zeros([TILE * TILE, PAD], tl.float32), tl.zeros([TILE * TILE, PAD], tl.float32)
    reach: tl.constexpr = (
        WINDOW + TILE - 1
    ) // TILE  # a window at the border lies all on one side of its tile
    for i in range(tl.maximum(own // across - reach, 0), tl.minimum(own // across + reach + 1, down)):
        for j in range(tl.maximum(own % across - reach, 0), tl.minimum(own % across + reach + 1, across)):
            top, left = window_start(i, height, WINDOW), window_start(j, width, WINDOW)
            seen = (
                inside & (top <= rows) & (rows < top + WINDOW) & (left <= columns) & (columns < left + WINDOW)
            )
            if tl.max(seen.to(tl.int32), 0) > 0:
                on_key, on_value = _from_tile(
                    key, value, tl.where(seen, 0.0, NEVER), None, on_key, on_value, q, grad_y, None, log_sum,
                    overlaps, scale, head, i * across + j, height, width, HEADS, D, PAD, PRECISION,
                )  # fmt: skip
    store_rows(grad_k, head, tokens, inside, scale * on_key, HEADS, D)
    store_rows(grad_v, head, tokens, inside, on_value, HEADS, D)


@kernel
def shared_gradients(
    q, k, v, bias, log_sum, grad_y, grad_share, overlaps, partial,
    scale, height, width, shared, landmarks, parts,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """For one block of the shared keys, from SPAN tiles. `partial` is `(batch, h, parts, shared, 2, d)`."""
    head, part = locate(parts)
    tiles, index = (
        tl.cdiv(height, TILE) * tl.cdiv(width, TILE),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
    )
    valid, marks = index < shared, tl.where(index < landmarks, 1.0, 0.0)
    key, value = (
        load_rows(k, head, index, valid, HEADS, D, PAD),
        load_rows(v, head, index, valid, HEADS, D, PAD),
    )
    on_key, on_value = tl.zeros([BLOCK, PAD], tl.float32), tl.zeros([BLOCK, PAD], tl.float32)
    for tile in range(part * SPAN, tl.minimum(part * SPAN + SPAN, tiles)):
        added = tl.load(bias + (head * tiles + tile) * shared + index, valid, other=NEVER)
        on_key, on_value = _from_tile(
            key, value, added, marks, on_key, on_value, q, grad_y, grad_share, log_sum, overlaps,
            scale, head, tile, height, width, HEADS, D, PAD, PRECISION,
        )  # fmt: skip
    columns = tl.arange(0, PAD)[None, :]
    to = partial + ((head * parts + part) * shared + index[:, None]) * 2 * D + columns
    tl.store(to, scale * on_key, valid[:, None] & (columns < D))
    tl.store(to + D, on_value, valid[:, None] & (columns < D))
