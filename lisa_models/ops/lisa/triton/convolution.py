"""The depthwise convolution. Each tap is a shifted load, which a rectangle finds in its cache."""

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton.tiles import (
    cells,
    kernel,
    load_at,
    load_rows,
    load_vector,
    locate_split,
    store_vector,
    zeros,
)


@triton.jit
def convolve(image, STRIDE: tl.constexpr, vectors, head, tile, BACK: tl.constexpr, L: tl.constexpr):
    """With the bias or, for gradients going BACK, with flipped filters. Prefix tokens get zeros."""
    SIZE: tl.constexpr = L.SIZE  # Triton 3.6 unrolls no loop over one of L's fields
    TAPS: tl.constexpr = SIZE * SIZE
    index, _, row, column = cells(tile, tl.arange(0, L.BLOCK), 0, L)
    filters = vectors + L.FILTERS_AT + head % (L.FILTERS // L.D) * L.D
    total = zeros(L.BLOCK, L.PAD)
    if tile.on_grid:
        if not BACK:
            total += load_vector(filters + TAPS * L.FILTERS, L.D, L.PAD)
        for i in range(SIZE):  # a real loop: unrolled, all 25 loads are hoisted and spill the registers
            dy = i - SIZE // 2
            row_inside = (row + dy >= 0) & (row + dy < tile.height)
            centres = image + (index + dy * tile.width).to(tl.int64) * STRIDE
            for j in tl.static_range(SIZE):
                dx, tap = j - SIZE // 2, i * SIZE + j
                inside = row_inside & (column + dx >= 0) & (column + dx < tile.width)
                weight = load_vector(filters + (TAPS - 1 - tap if BACK else tap) * L.FILTERS, L.D, L.PAD)
                total += weight * load_at(centres + dx * STRIDE, inside, L.D, L.PAD).to(tl.float32)
    return total


@kernel
def sum_filter_gradients(
    qkv, grad_y, partial_conv, batch, height, width, prefix, share, L: tl.constexpr, ROWS: tl.constexpr
):
    """One row of the filter for each program. A partial sum is the weight's gradient, then the bias's."""
    SIZE: tl.constexpr = L.SIZE
    program, filter_row, area = tl.program_id(0) // SIZE, tl.program_id(0) % SIZE, height * width
    image, head, _, begin, end = locate_split(program, batch, area, share, L.HEADS)
    dy, first_cell = filter_row - SIZE // 2, image * (prefix + area) + prefix
    grad_y += first_cell * L.C + head * L.D
    qkv += (first_cell + dy * width) * (3 * L.C) + 2 * L.C + head * L.D
    sums = (zeros(ROWS, L.PAD),) * (L.SIZE + 1)
    for first in range(begin, end, ROWS):
        cell = first + tl.arange(0, ROWS)
        grad = load_rows(grad_y, cell, cell < end, L.C, L.D, L.PAD).to(tl.float32)
        column, above = cell % width, cell + dy * width
        row_inside = (cell < end) & (above >= 0) & (above < area)
        updated = ()
        for tap in tl.static_range(SIZE):
            dx = tap - SIZE // 2
            inside = row_inside & (column + dx >= 0) & (column + dx < width)
            v = load_rows(qkv + dx * (3 * L.C), cell, inside, 3 * L.C, L.D, L.PAD)
            updated += (sums[tap] + grad * v.to(tl.float32),)
        updated += (sums[SIZE] + grad,)
        sums = updated

    # Heads come fastest among the programs, so those with filters of their own fill one partial sum.
    TAPS: tl.constexpr = SIZE * SIZE
    to = partial_conv + program.to(tl.int64) // (L.FILTERS // L.D) * (L.FILTERS * (TAPS + 1))
    own, columns = head % (L.FILTERS // L.D) * L.D, tl.arange(0, L.PAD)
    for tap in tl.static_range(SIZE):
        tl.store(to + (own + columns) * TAPS + filter_row * SIZE + tap, tl.sum(sums[tap], 0), columns < L.D)
    if filter_row == 0:
        store_vector(to + L.FILTERS * TAPS + own, tl.sum(sums[SIZE], 0), L.D)
