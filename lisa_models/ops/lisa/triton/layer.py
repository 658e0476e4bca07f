"""All that the kernels are compiled for, and where things lie in the buffers that they share.

This is read without importing Triton.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lisa_models.ops.lisa.operands import Sizes, Weights

TILE_COLUMNS = 8
HOP_PAD = 16  # the narrowest matrix that tensor cores take


class Layer(NamedTuple):
    """A size of 0 turns its part off."""

    HEADS: int
    D: int
    PAD: int  # D, rounded up to a power of two
    C: int
    PADDED_C: int
    POWER: int  # 0 when q and k are features already
    TABLE: bool
    HOPS: int
    GATED: bool
    WINDOW: int
    ALPHA: bool
    ALPHA_IS_LOGIT: bool
    SIZE: int  # of the convolution
    FILTERS: int
    BF16: bool  # fp16 lacks the range for φ and the summaries; TF32 has its precision and fp32's range
    PRECISION: str
    BLOCK: int  # tokens in a rectangle
    SUMMARIES: int  # for each head: Z = KᵀV from two hops on, then the core A = KᵀQ̃ from three
    # `vectors` holds 1 / softplus(scale), the gate's two biases, the convolution's taps and bias, and the
    # shares of the global and the local branch.
    BIASES_AT: int
    FILTERS_AT: int
    SHARES_AT: int
    # `planes`, (batch, h, PLANES, n), holds the hops' weights, their logits' gradients, and two planes for
    # the local softmax.
    LOCAL_PLANE: int
    PLANES: int
    GATE_STRIDE: int  # from one partial sum of the gate's gradients to the next
    TABLE_ROWS: int  # tokens for each program that sums the key table's gradient


def exceeded_limit(sizes: Sizes) -> str | None:
    """Why the kernels cannot take these sizes."""
    # Past these, a tile outgrows shared memory, or the unrolled loops take minutes to compile.
    for name, value, limit in (
        ("head width", sizes.head_width, 128),
        ("dim", sizes.channels, 4096),
        ("truncation", sizes.hops, HOP_PAD),
        ("local_window", sizes.window, 15),
        ("dwc_kernel_size", sizes.conv_size, 7),
    ):
        if value > limit:
            return f"its {name} is at most {limit}, not {value}"
    return None


def describe(qkv: Tensor, weights: Weights, sizes: Sizes) -> Layer:
    dtype = qkv.dtype
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    # `int` makes torch.compile settle on these sizes, which belong to the layer.
    constants = tuple(map(int, (sizes.heads, sizes.head_width, *sizes[6:])))
    return _describe(constants, tuple([x is not None for x in weights]), dtype == torch.bfloat16, exact)


@functools.cache
def _describe(constants: tuple[int, ...], present: tuple[bool, ...], bf16: bool, exact: bool) -> Layer:
    heads, d, hops, window, size, filters, power = constants
    has = dict(zip(Weights._fields, present, strict=True))
    channels, gated = heads * d, has["fc1_weight"]
    pad, padded_c = max(16, _power_of_two(d)), max(4, _power_of_two(channels))
    biases_at = _whole_vectors(channels) if has["scale"] else 0
    filters_at = biases_at + (pad + HOP_PAD if gated else 0)
    local_plane = 2 * hops if gated else hops
    return Layer(
        HEADS=heads,
        D=d,
        PAD=pad,
        C=channels,
        PADDED_C=padded_c,
        POWER=power if has["scale"] else 0,
        TABLE=has["key_pos"],
        HOPS=hops,
        GATED=gated,
        WINDOW=window,
        ALPHA=has["alpha"] or has["alpha_logit"],
        ALPHA_IS_LOGIT=has["alpha_logit"],
        SIZE=size,
        FILTERS=filters,
        BF16=bf16,
        PRECISION="tf32x3" if exact else "tf32",
        BLOCK=min(8192 // (pad * (2 if bf16 else 4)), 64),  # 8 KB at most, for the registers' sake
        SUMMARIES=min(max(hops - 1, 0), 2),
        BIASES_AT=biases_at,
        FILTERS_AT=filters_at,
        SHARES_AT=filters_at + _whole_vectors((size**2 + 1) * filters),
        LOCAL_PLANE=local_plane,
        PLANES=local_plane + (2 if window else 0),
        GATE_STRIDE=_whole_vectors((2 * d + 1 + hops) * d + hops) if gated else 0,
        TABLE_ROWS=max(1024 // padded_c, 1),
    )


def kept_lengths(layer: Layer, batch: int, tokens: int) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """Of `vectors`, `z` and `norms`, in fp32, and of `gate` and `summaries`, in the products' dtype.

    Laid end to end, each starts at a multiple of 16 bytes.
    """
    heads = batch * layer.HEADS * layer.PAD
    return (
        (layer.SHARES_AT + 4, heads if layer.SUMMARIES else 0, batch * tokens * 2 if layer.POWER else 0),
        ((2 * layer.PAD + HOP_PAD) * layer.PAD if layer.GATED else 0, heads * layer.SUMMARIES * layer.PAD),
    )


def empty_kept(qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """`norms` and `state`, which hold what `kept_lengths` lists."""
    layer = describe(qkv, weights, sizes)
    floats, matrices = kept_lengths(layer, sizes.batch, sizes.tokens)
    norms = qkv.new_empty(sum(floats), dtype=torch.float32)
    return norms, (qkv if layer.BF16 else norms).new_empty(sum(matrices))


def _power_of_two(x: int) -> int:
    return 1 << (x - 1).bit_length()


def _whole_vectors(floats: int) -> int:
    return (floats + 3) // 4 * 4
