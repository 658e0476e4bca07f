"""Finding rows, tiles and windows. An array is a pointer and its strides for images, heads and rows."""

import triton
import triton.language as tl

from lisa_models.ops.landmark import options

TILE = tl.constexpr(options.TILE)
# Triton would compile again whenever one of these became 1 or a multiple of 16.
_RUNTIME_SIZES = ("tokens", "height", "width", "shared", "landmarks", "parts")


def kernel(function):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in names if name in _RUNTIME_SIZES])


@triton.jit
def load_rows(array, head, rows, valid, HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr):
    """Rows of one head, padded with zeros. `head` counts the heads of all images."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(_starts(array, head, rows, HEADS) + columns, valid[:, None] & (columns < D), other=0.0)


@triton.jit
def store_rows(array, head, rows, valid, x, HEADS: tl.constexpr, D: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(_starts(array, head, rows, HEADS) + columns, x, valid[:, None] & (columns < D))


@triton.jit
def _starts(array, head, rows, HEADS: tl.constexpr):
    return (
        array[0] + head // HEADS * array[1] + head % HEADS * array[2] + rows[:, None].to(tl.int64) * array[3]
    )


@triton.jit
def locate(parts):
    """This program's head, and its part of that head's work."""
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts


@triton.jit
def tile_places(tile, width):
    """The rows and columns of a tile's tokens."""
    place, across = tl.arange(0, TILE * TILE), tl.cdiv(width, TILE)
    return tile // across * TILE + place // TILE, tile % across * TILE + place % TILE


@triton.jit
def window_start(tile_index, length, WINDOW: tl.constexpr):
    """Along one axis, moved inward at the border."""
    return tl.maximum(tl.minimum(tile_index * TILE - (WINDOW - TILE) // 2, length - WINDOW), 0)


@triton.jit
def window_tokens(tile, place, height, width, WINDOW: tl.constexpr):
    """The tokens at some places of a tile's window, and whether each exists."""
    across = tl.cdiv(width, TILE)
    rows = window_start(tile // across, height, WINDOW) + place // WINDOW
    columns = window_start(tile % across, width, WINDOW) + place % WINDOW
    return rows * width + columns, (place < WINDOW * WINDOW) & (rows < height) & (columns < width)
