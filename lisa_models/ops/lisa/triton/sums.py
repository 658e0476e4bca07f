"""Adding up partial sums, in a fixed order."""

import functools

import triton
import triton.language as tl

from lisa_models.ops.lisa.triton.features import table_rows
from lisa_models.ops.lisa.triton.layer import Layer
from lisa_models.ops.lisa.triton.tiles import kernel, load_rows, store_at, zeros

NARROW = tl.constexpr(32)  # columns for each program, where partial sums are many and short
WIDE = tl.constexpr(256)  # where they are few and long


@triton.jit
def _add_columns(
    total,
    partial,
    parts,
    block,
    COUNT: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One block of the COUNT columns of `parts` rows."""
    columns, sums = block * WIDTH + tl.arange(0, WIDTH), zeros(ROWS, WIDTH)
    for first in range(0, parts, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        sums += tl.load(
            partial + rows * STRIDE + columns[None, :], (rows < parts) & (columns < COUNT)[None, :], other=0.0
        )
    tl.store(total + columns, tl.sum(sums, 0), columns < COUNT)


@kernel
def add_up_summaries(partial, totals, parts, L: tl.constexpr, ROWS: tl.constexpr):
    """Z and A, or their gradients, for each head of each image."""
    COUNT: tl.constexpr = L.SUMMARIES * L.PAD * L.PAD
    head, block = (tl.program_id(0) // (COUNT // WIDE)).to(tl.int64), tl.program_id(0) % (COUNT // WIDE)
    _add_columns(
        totals + head * COUNT, partial + head * parts * COUNT, parts, block, COUNT, COUNT, WIDE, ROWS
    )


@kernel
def add_up_z(partial, totals, parts, L: tl.constexpr, ROWS: tl.constexpr):
    """The gradient of z, for each image."""
    BLOCKS: tl.constexpr = (L.C + NARROW - 1) // NARROW
    image, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    _add_columns(totals + image * L.C, partial + image * parts * L.C, parts, block, L.C, L.C, NARROW, ROWS)


@triton.jit
def _take_turn(program, grad, partial, parts, COUNT: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr):
    """The next few programs add up one weight's gradient. Returns `program`, counted from after them."""
    if (program >= 0) & (program < (COUNT + NARROW - 1) // NARROW):
        _add_columns(grad, partial, parts, program, COUNT, STRIDE, NARROW, ROWS)
    return program - (COUNT + NARROW - 1) // NARROW


@triton.jit
def _add_numbers(total, partial, parts, STEP: tl.constexpr):
    sums = tl.zeros((STEP,), tl.float32)
    for first in range(0, parts, STEP):
        at = first + tl.arange(0, STEP)
        sums += tl.load(partial + at, at < parts, other=0.0)
    tl.store(total, tl.sum(sums, 0))


@triton.jit
def _add_images(grad_key_pos, grad_key_pos_prefix, grad_qkv, block, batch, tokens, prefix, L: tl.constexpr):
    """The key table's gradient is k's, summed over the batch."""
    index, total = block * L.TABLE_ROWS + tl.arange(0, L.TABLE_ROWS), zeros(L.TABLE_ROWS, L.PADDED_C)
    grad_k = grad_qkv + L.C
    for _ in tl.range(batch, loop_unroll_factor=8 if L.C <= 1024 else 2):
        total += load_rows(grad_k, index, index < tokens, 3 * L.C, L.C, L.PADDED_C).to(tl.float32)
        grad_k += tokens.to(tl.int64) * (3 * L.C)
    store_at(table_rows(grad_key_pos, grad_key_pos_prefix, index, prefix, L), index < tokens, total, L.C)


@kernel
def add_up_weights(
    grad_qkv, partial_scale, partial_gate, partial_alpha, partial_conv,
    grad_key_pos, grad_key_pos_prefix, grad_scale, grad_fc1_weight, grad_fc1_bias, grad_fc2_weight,
    grad_fc2_bias, grad_alpha, grad_conv_weight, grad_conv_bias,
    batch, tokens, prefix, scale_parts, gate_parts, alpha_parts, conv_parts,
    L: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write every weight's gradient, in its own dtype."""
    program = tl.program_id(0)
    if L.ALPHA:
        if program == 0:
            _add_numbers(grad_alpha, partial_alpha, alpha_parts, ROWS * NARROW)
        program -= 1
    if L.POWER > 0:
        program = _take_turn(program, grad_scale, partial_scale, scale_parts, L.C, L.C, ROWS)
    if L.SIZE > 0:
        WEIGHTS: tl.constexpr = L.FILTERS * L.SIZE * L.SIZE
        BOTH: tl.constexpr = WEIGHTS + L.FILTERS
        program = _take_turn(program, grad_conv_weight, partial_conv, conv_parts, WEIGHTS, BOTH, ROWS)
        program = _take_turn(
            program, grad_conv_bias, partial_conv + WEIGHTS, conv_parts, L.FILTERS, BOTH, ROWS
        )
    if L.GATED:
        program = _take_turn(
            program, grad_fc1_weight, partial_gate, gate_parts, 2 * L.D * L.D, L.GATE_STRIDE, ROWS
        )
        partial_gate += 2 * L.D * L.D
        program = _take_turn(program, grad_fc1_bias, partial_gate, gate_parts, L.D, L.GATE_STRIDE, ROWS)
        partial_gate += L.D
        program = _take_turn(
            program, grad_fc2_weight, partial_gate, gate_parts, L.HOPS * L.D, L.GATE_STRIDE, ROWS
        )
        partial_gate += L.HOPS * L.D
        program = _take_turn(program, grad_fc2_bias, partial_gate, gate_parts, L.HOPS, L.GATE_STRIDE, ROWS)
    if L.TABLE:  # noqa: SIM102  the outer test is settled when compiling
        if program >= 0:
            _add_images(grad_key_pos, grad_key_pos_prefix, grad_qkv, program, batch, tokens, prefix, L)


@functools.cache
def small_weight_programs(layer: Layer) -> int:
    """How many programs of `add_up_weights` come ahead of the key table's."""
    d, counts = layer.D, [layer.C if layer.POWER else 0, layer.FILTERS * layer.SIZE**2, layer.FILTERS]
    if layer.GATED:
        counts += [2 * d * d, d, layer.HOPS * d, layer.HOPS]
    return layer.ALPHA + sum(triton.cdiv(count, NARROW.value) for count in counts)
