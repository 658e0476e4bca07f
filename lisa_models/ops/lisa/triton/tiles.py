"""Which tokens a program takes, and loading and storing them. `index` counts tokens within an image."""

from typing import NamedTuple

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton import layer

COLUMNS = tl.constexpr(layer.TILE_COLUMNS)
HOP_PAD = tl.constexpr(layer.HOP_PAD)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Triton would compile again whenever one of these became 1 or a multiple of 16.
RUNTIME_SIZES = ("batch", "tokens", "height", "width", "prefix", "share", "key_splits", "parts")
# These are read as the layer holds them, and FSDP leaves parameters at any offset.
SMALL_WEIGHTS = (
    "scale",
    "fc1_weight",
    "fc1_bias",
    "fc2_weight",
    "fc2_bias",
    "alpha",
    "conv_weight",
    "conv_bias",
)


def kernel(function):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(
        function,
        do_not_specialize=[name for name in names if name in RUNTIME_SIZES or name.endswith("_parts")],
        do_not_specialize_on_alignment=[name for name in names if name in SMALL_WEIGHTS],
    )


class Rectangle(NamedTuple):
    """L.BLOCK tokens: a rectangle of the grid or, if not `on_grid`, a run of prefix tokens from `top`."""

    on_grid: tl.tensor
    top: tl.tensor
    left: tl.tensor
    height: tl.tensor
    width: tl.tensor
    prefix: tl.tensor


@triton.jit
def locate(program, batch, parts, HEADS: tl.constexpr):
    """The image, the part of it (a tile or a split) and the head.

    Heads come fastest, as in memory. Up to 8 images come next, and so find the key table's rows in cache.
    """
    together = tl.minimum(batch & -batch, 8)
    rest = program // HEADS
    image = rest // (together * parts) * together + rest % together
    return image.to(tl.int64), rest // together % parts, program % HEADS


@triton.jit
def locate_split(program, batch, tokens, share, HEADS: tl.constexpr):
    """For a sum over tokens: the image, the head, the partial sum's number, and its first and last token."""
    splits = tl.cdiv(tokens, share)
    image, split, head = locate(program, batch, splits, HEADS)
    part = (image * HEADS + head) * splits + split
    return image, head, part, split * share, tl.minimum(split * share + share, tokens)


@triton.jit
def locate_rectangle(program, batch, height, width, prefix, L: tl.constexpr):
    """The image, the head, the tile's number in the batch, and the tile."""
    across = tl.cdiv(width, COLUMNS)
    grid_tiles = across * tl.cdiv(height, L.BLOCK // COLUMNS)
    tiles = grid_tiles + tl.cdiv(prefix, L.BLOCK)
    image, tile, head = locate(program, batch, tiles, L.HEADS)
    on_grid = tile < grid_tiles
    top = tl.where(on_grid, tile // across * (L.BLOCK // COLUMNS), (tile - grid_tiles) * L.BLOCK)
    rectangle = Rectangle(on_grid, top, tile % across * COLUMNS, height, width, prefix)
    return image, head, image * tiles + tile, rectangle


@triton.jit
def cells(tile, slots, REACH: tl.constexpr, L: tl.constexpr):
    """The `index`, `valid`, row and column of a tile's tokens, with a border of REACH around a rectangle."""
    ACROSS: tl.constexpr = COLUMNS + 2 * REACH
    row, column = tile.top - REACH + slots // ACROSS, tile.left - REACH + slots % ACROSS
    inside = (row >= 0) & (row < tile.height) & (column >= 0) & (column < tile.width)
    inside &= slots < ACROSS * (L.BLOCK // COLUMNS + 2 * REACH)
    index = tl.where(tile.on_grid, tile.prefix + row * tile.width + column, tile.top + slots)
    return index, tl.where(tile.on_grid, inside, (slots < L.BLOCK) & (index < tile.prefix)), row, column


@triton.jit
def zeros(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros((HEIGHT, WIDTH), tl.float32)  # Triton 3.6 cannot put L's fields in a shape directly


@triton.jit
def load_at(rows, valid, WIDTH: tl.constexpr, PAD: tl.constexpr):
    """WIDTH entries from each pointer, padded with zeros to PAD."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(rows[:, None] + columns, valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def load_rows(start, index, valid, STRIDE: tl.constexpr, WIDTH: tl.constexpr, PAD: tl.constexpr):
    return load_at(start + index.to(tl.int64) * STRIDE, valid, WIDTH, PAD)


@triton.jit
def store_at(rows, valid, x, WIDTH: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + columns, x, valid[:, None] & (columns < WIDTH))


@triton.jit
def store_rows(start, index, valid, x, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    store_at(start + index.to(tl.int64) * STRIDE, valid, x, WIDTH)


@triton.jit
def load_vector(start, WIDTH: tl.constexpr, PAD: tl.constexpr):
    """In fp32, shaped as a row."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(start + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_vector(start, x, WIDTH: tl.constexpr):
    columns = tl.arange(0, x.shape[0])
    tl.store(start + columns, x, columns < WIDTH)


@triton.jit
def dense(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The offsets of a dense matrix."""
    return tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load_matrix(start, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Transposed by its offsets, since `tl.trans` would pass all of it through each warp's registers."""
    if TRANSPOSED:
        at = tl.arange(0, WIDTH)[:, None] + tl.arange(0, HEIGHT)[None, :] * WIDTH
    else:
        at = dense(HEIGHT, WIDTH)
    return tl.load(start + at)


@triton.jit
def operand(x, L: tl.constexpr):
    """In the precision of the matrix products."""
    return x.to(tl.bfloat16 if L.BF16 else tl.float32)


@triton.jit
def finished(x, L: tl.constexpr):
    """An operand that is computed here, once.

    Otherwise Triton moves the arithmetic to the product, where each warp repeats it, and registers spill.
    It moves nothing past an instruction that claims side effects, and this one is a copy that costs nothing.
    """
    x = operand(x, L)
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2 if L.BF16 else 1)
    return x


@triton.jit
def product(a, b, total, L: tl.constexpr):
    """total + a b, accumulated in fp32. `total` may be None."""
    return tl.dot(operand(a, L), operand(b, L), total, input_precision=L.PRECISION)
