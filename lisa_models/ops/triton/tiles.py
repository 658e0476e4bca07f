"""Addressing shared by the kernels. A tile starts at a 64-bit offset; offsets within it are 32-bit."""

import triton
import triton.language as tl

from lisa_models.ops import operands

EPSILON = tl.constexpr(operands.EPSILON)
# Triton would compile again whenever one of these became 1 or a multiple of 16.
RUNTIME_SIZES = ("tokens", "height", "width", "prefix", "splits", "key_splits")


def kernel(function):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in names if name in RUNTIME_SIZES])


@triton.jit
def locate(program, parts, HEADS: tl.constexpr):
    """The image, the part of it (a tile or a split) and the head. Heads come fastest, as in memory."""
    return (program // HEADS // parts).to(tl.int64), program // HEADS % parts, program % HEADS


@triton.jit
def split_range(tokens, split, splits, BLOCK: tl.constexpr):
    """The tokens of one split, in whole tiles."""
    share = tl.cdiv(tl.cdiv(tokens, BLOCK), splits) * BLOCK
    return split * share, tl.minimum(split * share + share, tokens)


@triton.jit
def load_rows(start, rows, valid, STRIDE: tl.constexpr, WIDTH: tl.constexpr, PAD: tl.constexpr):
    """WIDTH entries of each row, padded with zeros to PAD."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(start + rows[:, None] * STRIDE + columns, valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def store_rows(start, rows, valid, x, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(start + rows[:, None] * STRIDE + columns, x, valid[:, None] & (columns < WIDTH))


@triton.jit
def add_to_rows(start, rows, valid, x, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    store_rows(
        start, rows, valid, x + load_rows(start, rows, valid, STRIDE, WIDTH, x.shape[1]), STRIDE, WIDTH
    )


@triton.jit
def load_vector(start, WIDTH: tl.constexpr, PAD: tl.constexpr):
    """In fp32, shaped as a row."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(start + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def square(PAD: tl.constexpr):
    """The offsets of a dense PAD × PAD matrix."""
    return tl.arange(0, PAD)[:, None] * PAD + tl.arange(0, PAD)[None, :]


@triton.jit
def head_state(state, image_head, HOPS: tl.constexpr, PAD: tl.constexpr):
    """z. After it, from offset PAD, come Z₁ … Z_(T−1) and then the core A = KᵀQ̃, where Zₜ = Aᵗ⁻¹ KᵀV."""
    return state + image_head * ((1 + (HOPS - 1 + (HOPS > 2)) * PAD) * PAD)


@triton.jit
def product(a, b, total, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """total + a b, accumulated in fp32. `total` may be None."""
    return tl.dot(a.to(DTYPE), b.to(DTYPE), total, input_precision=PRECISION)


@triton.jit
def reciprocal_normaliser(q, z):
    return 1 / (tl.sum(q.to(tl.float32) * z, 1) + EPSILON)
