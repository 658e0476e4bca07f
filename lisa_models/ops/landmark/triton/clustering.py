"""The two halves of a k-means step. Nothing is atomic, so a result repeats exactly."""

import triton.language as tl

from lisa_models.ops.landmark.triton.addressing import kernel, load_rows, locate


@kernel
def nearest(
    keys, directions, offsets, members, tokens, shared,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, part = locate(tl.cdiv(tokens, 64))
    rows = part * 64 + tl.arange(0, 64)
    key = load_rows(keys, head, rows, rows < tokens, HEADS, D, PAD)
    largest, best = tl.full([64], -float("inf"), tl.float32), tl.zeros([64], tl.int32)
    for first in range(0, shared, BLOCK):
        index = first + tl.arange(0, BLOCK)
        direction = load_rows(directions, head, index, index < shared, HEADS, D, PAD)
        offset = tl.load(offsets + head * shared + index, index < shared, other=-float("inf"))
        scores = tl.dot(key, tl.trans(direction), input_precision="tf32x3") + offset[None, :]
        top, place = tl.max(scores, 1, return_indices=True)
        best, largest = tl.where(top > largest, first + place, best), tl.maximum(top, largest)
    tl.store(members + head * tokens + rows, best, rows < tokens)


@kernel
def sums(
    x, members, partial, tokens, shared, parts,
    HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """For 64 clusters, the sums of their members among SPAN tokens, as a product with a matrix of 0 and 1."""
    head, part = locate(parts)
    index = tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros([64, PAD], tl.float32)
    for first in range(part * SPAN, tl.minimum(part * SPAN + SPAN, tokens), BLOCK):
        rows = first + tl.arange(0, BLOCK)
        member = tl.load(members + head * tokens + rows, rows < tokens, other=-1)
        values = load_rows(x, head, rows, rows < tokens, HEADS, D, PAD)
        belongs = tl.where(index[:, None] == member[None, :], 1.0, 0.0).to(values.dtype)
        total = tl.dot(belongs, values, total, input_precision="tf32x3")
    columns = tl.arange(0, PAD)[None, :]
    to = partial + ((head * parts + part) * shared + index[:, None]) * D + columns
    tl.store(to, total, (index[:, None] < shared) & (columns < D))
