"""The local branch and the depthwise convolution. Tiles are rectangles, so neighbours stay in cache."""

import triton
import triton.language as tl

from lisa_models.ops.triton.tiles import add_to_rows, kernel, load_rows, load_vector, locate, split_range

TILE_COLUMNS = tl.constexpr(8)


@triton.jit
def _rectangle(height, width, prefix, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's image and head, its first token, its tokens counted from there, and their places."""
    across = tl.cdiv(width, TILE_COLUMNS)
    grid_tiles = across * tl.cdiv(height, BLOCK // TILE_COLUMNS)
    image, tile, head = locate(tl.program_id(0), grid_tiles + tl.cdiv(prefix, BLOCK), HEADS)
    index, on_grid = tl.arange(0, BLOCK), tile < grid_tiles
    top, left = tile // across * (BLOCK // TILE_COLUMNS), tile % across * TILE_COLUMNS
    first = tl.where(on_grid, prefix + top * width + left, (tile - grid_tiles) * BLOCK)
    rows = tl.where(on_grid, index // TILE_COLUMNS * width + index % TILE_COLUMNS, index)
    # A prefix token lies far above the image, where it has no neighbours.
    row, column = tl.where(on_grid, top, -1024) + index // TILE_COLUMNS, left + index % TILE_COLUMNS
    valid = tl.where(on_grid, (row < height) & (column < width), first + index < prefix)
    return image, head, first, rows, valid, (row, column, height, width)


@triton.jit
def _neighbour(places, tap: tl.constexpr, SIZE: tl.constexpr):
    """How many tokens away a tap of a SIZE × SIZE stencil is, and for which tokens it is in the image."""
    row, column, height, width = places
    dy: tl.constexpr = tap // SIZE - SIZE // 2
    dx: tl.constexpr = tap % SIZE - SIZE // 2
    return dy * width + dx, (row + dy >= 0) & (row + dy < height) & (column + dx >= 0) & (column + dx < width)


@triton.jit
def _attended(places, valid, tap: tl.constexpr, WINDOW: tl.constexpr):
    """The same for the local branch, where every token sees itself."""
    shift, inside = _neighbour(places, tap, WINDOW)
    if tap == WINDOW * WINDOW // 2:
        inside = valid
    return shift, inside


@triton.jit
def _dot_neighbours(
    x, others, rows, valid, places, STRIDE: tl.constexpr, D: tl.constexpr, WINDOW: tl.constexpr
):
    dots = ()
    for tap in tl.static_range(WINDOW * WINDOW):
        shift, inside = _attended(places, valid, tap, WINDOW)
        dots += (tl.sum(x * load_rows(others + shift * STRIDE, rows, inside, STRIDE, D, x.shape[1]), 1),)
    return dots


@triton.jit
def _add_neighbours(
    total, weights, others, rows, valid, places, STRIDE: tl.constexpr, D: tl.constexpr, WINDOW: tl.constexpr
):
    for tap in tl.static_range(WINDOW * WINDOW):
        shift, inside = _attended(places, valid, tap, WINDOW)
        total += weights[tap][:, None] * load_rows(
            others + shift * STRIDE, rows, inside, STRIDE, D, total.shape[1]
        )
    return total


@triton.jit
def _local_weights(
    query, rows, valid, places, C: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, WINDOW: tl.constexpr
):
    """The softmax over the window, as one vector per tap."""
    q = load_rows(query, rows, valid, 2 * C, D, PAD).to(tl.float32) * (D**-0.5)
    dots = _dot_neighbours(q, query + C, rows, valid, places, 2 * C, D, WINDOW)
    largest = dots[WINDOW * WINDOW // 2]
    for tap in tl.static_range(WINDOW * WINDOW):
        largest = tl.where(_attended(places, valid, tap, WINDOW)[1], tl.maximum(largest, dots[tap]), largest)
    terms, total = (), tl.where(valid, 0.0, 1.0)
    for tap in tl.static_range(WINDOW * WINDOW):
        terms += (
            tl.exp(tl.where(_attended(places, valid, tap, WINDOW)[1], dots[tap] - largest, -float("inf"))),
        )
        total += terms[tap]
    return _scaled(terms, 1 / total, WINDOW * WINDOW)


@triton.jit
def _scaled(vectors, factor, COUNT: tl.constexpr):
    result = ()
    for index in tl.static_range(COUNT):
        result += (vectors[index] * factor,)
    return result


@triton.jit
def _add_convolution(
    total, image, filters, rows, places,
    STRIDE: tl.constexpr, D: tl.constexpr, SIZE: tl.constexpr, FILTERS: tl.constexpr, FLIPPED: tl.constexpr,
):  # fmt: skip
    """`filters` is `(taps, FILTERS)`. Flipped, it carries gradients back."""
    row, column, height, width = places
    for i in range(SIZE):  # a real loop: unrolled, all 25 loads are hoisted and spill the registers
        dy = i - SIZE // 2
        row_inside = (row + dy >= 0) & (row + dy < height)
        for j in tl.static_range(SIZE):
            dx, tap = j - SIZE // 2, i * SIZE + j
            inside = row_inside & (column + dx >= 0) & (column + dx < width)
            weight = load_vector(
                filters + (SIZE * SIZE - 1 - tap if FLIPPED else tap) * FILTERS, D, total.shape[1]
            )
            total += weight * load_rows(
                image + dy * width * STRIDE + dx * STRIDE, rows, inside, STRIDE, D, total.shape[1]
            )
    return total


@triton.jit
def _local_share(alpha):
    share = 1.0
    if alpha is not None:
        share = tl.load(alpha).to(tl.float32)
    return share


@kernel
def attend_locally(
    qkv, features, alpha, filters, conv_bias, y, tokens, height, width, prefix,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, WINDOW: tl.constexpr, SIZE: tl.constexpr,
    FILTERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add α Yl and the convolution to `y`."""
    C: tl.constexpr = HEADS * D
    image, head, first, rows, valid, places = _rectangle(height, width, prefix, HEADS, BLOCK)
    token = image * tokens + first
    value = qkv + token * 3 * C + 2 * C + head * D
    out = tl.zeros((BLOCK, PAD), tl.float32)
    if WINDOW > 0:
        weights = _local_weights(features + token * 2 * C + head * D, rows, valid, places, C, D, PAD, WINDOW)
        weights = _scaled(weights, _local_share(alpha), WINDOW * WINDOW)
        out = _add_neighbours(out, weights, value, rows, valid, places, 3 * C, D, WINDOW)
    if SIZE > 0:
        own = head % (FILTERS // D) * D
        on_grid = _neighbour(places, SIZE * SIZE // 2, SIZE)[1]
        out = _add_convolution(out, value, filters + own, rows, places, 3 * C, D, SIZE, FILTERS, False)
        out += tl.where(on_grid[:, None], load_vector(conv_bias + own, D, PAD), 0.0)
    add_to_rows(y + token * C + head * D, rows, valid, out, C, D)


@kernel
def attend_locally_backward(
    qkv, features, alpha, grad_y, grad_features, local_planes, grad_alpha, tokens, height, width, prefix,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add to q's gradient. Leave each tap's weight, then each logit's gradient, in `local_planes`."""
    C: tl.constexpr = HEADS * D
    TAPS: tl.constexpr = WINDOW * WINDOW
    image, head, first, rows, valid, places = _rectangle(height, width, prefix, HEADS, BLOCK)
    token, image_head, share = image * tokens + first, image * HEADS + head, _local_share(alpha)
    query = token * 2 * C + head * D
    weights = _local_weights(features + query, rows, valid, places, C, D, PAD, WINDOW)
    grad = load_rows(grad_y + token * C + head * D, rows, valid, C, D, PAD).to(tl.float32)
    overlaps = _dot_neighbours(
        grad, qkv + token * 3 * C + 2 * C + head * D, rows, valid, places, 3 * C, D, WINDOW
    )
    mixed = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        mixed += weights[tap] * overlaps[tap]
    grad_logits = ()
    for tap in tl.static_range(TAPS):
        grad_logits += (share * (D**-0.5) * weights[tap] * (overlaps[tap] - mixed),)
    grad_q = tl.zeros((BLOCK, PAD), tl.float32)
    grad_q = _add_neighbours(grad_q, grad_logits, features + query + C, rows, valid, places, 2 * C, D, WINDOW)
    add_to_rows(grad_features + query, rows, valid, grad_q, 2 * C, D)

    # Gathered into one tensor, the planes cross between threads once, not once each.
    PLANES: tl.constexpr = triton.next_power_of_2(2 * TAPS)
    plane = tl.arange(0, PLANES)[None, :]
    sent = tl.zeros((BLOCK, PLANES), tl.float32)
    for tap in tl.static_range(TAPS):
        sent = tl.where(plane == tap, share * weights[tap][:, None], sent)
        sent = tl.where(plane == TAPS + tap, grad_logits[tap][:, None], sent)
    to = local_planes + (image_head * 2 * TAPS + plane) * tokens + first + rows[:, None]
    tl.store(to, sent, valid[:, None] & (plane < 2 * TAPS))
    if grad_alpha is not None:
        to = grad_alpha + image_head * tokens + first + rows
        tl.store(to, tl.load(to, valid) + mixed, valid)


@triton.jit
def _received(planes, tokens, rows, valid, places, WINDOW: tl.constexpr):
    """What each neighbour sent towards a token, which is that neighbour's opposite tap."""
    values = ()
    for tap in tl.static_range(WINDOW * WINDOW):
        shift, inside = _attended(places, valid, tap, WINDOW)
        values += (tl.load(planes + (WINDOW * WINDOW - 1 - tap) * tokens + shift + rows, inside, other=0.0),)
    return values


@kernel
def gather_gradients(
    features, filters, grad_y, hop_planes, local_planes, grad_features, grad_qkv,
    tokens, height, width, prefix,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, HOPS: tl.constexpr, WINDOW: tl.constexpr,
    SIZE: tl.constexpr, FILTERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add to the gradients of k and v from the tokens that read them. Gathering needs no atomics."""
    C: tl.constexpr = HEADS * D
    image, head, first, rows, valid, places = _rectangle(height, width, prefix, HEADS, BLOCK)
    token, image_head = image * tokens + first, image * HEADS + head
    grad, query = grad_y + token * C + head * D, token * 2 * C + head * D
    grad_v = tl.zeros((BLOCK, PAD), tl.float32)
    if WINDOW > 0:
        planes = local_planes + image_head * 2 * WINDOW * WINDOW * tokens + first
        grad_logits = _received(planes + WINDOW * WINDOW * tokens, tokens, rows, valid, places, WINDOW)
        grad_k = _add_neighbours(grad_v, grad_logits, features + query, rows, valid, places, 2 * C, D, WINDOW)
        weights = _received(planes, tokens, rows, valid, places, WINDOW)
        add_to_rows(grad_features + query + C, rows, valid, grad_k, 2 * C, D)
        grad_v = _add_neighbours(grad_v, weights, grad, rows, valid, places, C, D, WINDOW)
    if HOPS > 0:
        own = tl.load(hop_planes + image_head * (HOPS + 1) * tokens + first + rows, valid, other=0.0)
        grad_v += own[:, None] * load_rows(grad, rows, valid, C, D, PAD)
    if SIZE > 0:
        grad_v = _add_convolution(
            grad_v, grad, filters + head % (FILTERS // D) * D, rows, places, C, D, SIZE, FILTERS, True
        )
    add_to_rows(grad_qkv + token * 3 * C + 2 * C + head * D, rows, valid, grad_v, 3 * C, D)


@kernel
def sum_filter_gradients(
    qkv, grad_y, partial_grad_conv, tokens, height, width, prefix, splits,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, SIZE: tl.constexpr, FILTERS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One row of the filter per program. A partial sum is the weight's gradient, then the bias's."""
    C: tl.constexpr = HEADS * D
    program, filter_row = tl.program_id(0) // SIZE, tl.program_id(0) % SIZE
    image, split, head = locate(program, splits, HEADS)
    begin, end = split_range(height * width, split, splits, BLOCK)
    rows, dy = tl.arange(0, BLOCK), filter_row - SIZE // 2
    sums = (tl.zeros((BLOCK, PAD), tl.float32),) * (SIZE + 1)
    for first in range(begin, end, BLOCK):
        cell, token = first + rows, image * tokens + prefix + first
        grad = load_rows(grad_y + token * C + head * D, rows, cell < end, C, D, PAD).to(tl.float32)
        column, above = cell % width, cell + dy * width
        row_inside = (cell < end) & (above >= 0) & (above < height * width)
        value = qkv + (token + dy * width) * 3 * C + 2 * C + head * D
        updated = ()
        for tap in tl.static_range(SIZE):
            inside = row_inside & (column + (tap - SIZE // 2) >= 0) & (column + (tap - SIZE // 2) < width)
            updated += (
                sums[tap] + grad * load_rows(value + (tap - SIZE // 2) * 3 * C, rows, inside, 3 * C, D, PAD),
            )
        updated += (sums[SIZE] + grad,)
        sums = updated
    to = partial_grad_conv + program.to(tl.int64) // (FILTERS // D) * FILTERS * (SIZE * SIZE + 1)
    columns = tl.arange(0, PAD)
    own = head % (FILTERS // D) * D + columns
    for tap in tl.static_range(SIZE):
        tl.store(to + own * SIZE * SIZE + filter_row * SIZE + tap, tl.sum(sums[tap], 0), columns < D)
    if filter_row == 0:
        tl.store(to + FILTERS * SIZE * SIZE + own, tl.sum(sums[SIZE], 0), columns < D)
