// Products of small matrices whose rows are whole vectors.
#pragma once

#include <algorithm>

#include "lookahead.h"

// Rows of floats, `stride` apart.
struct Rows {
    float* data;
    Index stride;
    INLINE float* operator[](Index row) const { return data + row * stride; }
    INLINE Rows from_row(Index row) const { return {data + row * stride, stride}; }
    INLINE Rows from_column(Index column) const { return {data + column, stride}; }
};

enum Form { PLAIN, TRANSPOSED };
enum Mode { OVERWRITE, ACCUMULATE };
// What the factors of a product are rounded to. Sums are in fp32 either way.
enum Precision : Index { FP32, BF16 };

// One block of the product, held in registers. Each step may fetch one cache line, from `ahead` on.
template <Form FORM, Precision PRECISION, int ROWS, int VECTORS, bool FETCH>
INLINE void multiply_block(Rows out, Rows a, Rows b, Index depth, Mode mode, const char* ahead) {
    Vec sums[ROWS][VECTORS] = {};
    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
        if (FETCH) __builtin_prefetch(ahead + k * LINE_BYTES);
        Vec right[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; ++j) right[j] = load(b[k] + j * LANES);
        UNROLL for (int i = 0; i < ROWS; ++i) {
            const Vec left = splat(FORM == PLAIN ? a[i][k] : a[k][i]);
            UNROLL for (int j = 0; j < VECTORS; ++j)
                sums[i][j] = PRECISION == BF16 ? add_pair_products(sums[i][j], Bits(left), Bits(right[j]))
                                               : sums[i][j] + left * right[j];
        }
    }
    const auto finish = [&](const auto& write) LAMBDA {
        UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (int j = 0; j < VECTORS; ++j)
            write(out[i] + j * LANES, sums[i][j]);
    };
    mode == ACCUMULATE ? finish(add_to) : finish([](float* to, Vec x) LAMBDA { store(to, x); });
}

template <Form FORM, Precision PRECISION, int ROWS, int VECTORS>
void multiply_panel(Rows out, Rows a, Rows b, Index row, Index rows, Index depth, Mode mode) {
    Lookahead& ahead = lookahead;
    for (; row + ROWS <= rows; row += ROWS) {
        const Rows left = FORM == PLAIN ? Rows{a[row], a.stride} : a.from_column(row);
        const Rows to{out[row], out.stride};
        if (const char* lines = ahead.take(depth))
            multiply_block<FORM, PRECISION, ROWS, VECTORS, true>(to, left, b, depth, mode, lines);
        else
            multiply_block<FORM, PRECISION, ROWS, VECTORS, false>(to, left, b, depth, mode, nullptr);
    }
    if constexpr (ROWS > 1) {
        constexpr int FEWER = ROWS > 4 ? 4 : ROWS / 2;
        if (row < rows) multiply_panel<FORM, PRECISION, FEWER, VECTORS>(out, a, b, row, rows, depth, mode);
    }
}

// In bf16, each entry of `a` and `b` is a pair.
template <Form FORM, Precision PRECISION>
void multiply_panels(Rows out, Rows a, Rows b, Index rows, Index columns, Index depth, Mode mode) {
    Index column = 0;
    const auto take = [&](const auto& panel, Index width) LAMBDA {
        for (; column + width <= columns; column += width)
            panel(out.from_column(column), a, b.from_column(column), 0, rows, depth, mode);
    };
    constexpr bool MANY_REGISTERS = LANES == 16;  // 32 of them, against 16
    if constexpr (MANY_REGISTERS) take(multiply_panel<FORM, PRECISION, 6, 4>, 4 * LANES);
    take(multiply_panel<FORM, PRECISION, MANY_REGISTERS ? 8 : 6, 2>, 2 * LANES);
    take(multiply_panel<FORM, PRECISION, 8, 1>, LANES);
}

// Pairs the first half of the rows with the second. An odd row out is paired with zeros.
inline void pair_rows(Rows to, Rows from, Index rows, Index columns) {
    for (Index i = 0, half = (rows + 1) / 2; i < half; ++i)
        for (Index c = 0; c < columns; c += LANES) {
            const Vec second = half + i < rows ? load_first(from[half + i] + c, columns - c) : Vec{};
            store(to[i] + c, paired(load_first(from[i] + c, columns - c), second));
        }
}

inline void pair_columns(Rows to, Rows from, Index rows, Index columns) {
    for (Index i = 0, half = (columns + 1) / 2; i < rows; ++i)
        for (Index c = 0; c < half; c += LANES) {
            const Vec second = load_first(from[i] + half + c, columns - half - c);
            store(to[i] + c, paired(load_first(from[i] + c, half - c), second));
        }
}

// out (rows x columns) = a b or aᵀ b, where b is depth x columns.
template <Form FORM>
void multiply(Rows out, Rows a, Rows b, Index rows, Index columns, Index depth, Mode mode,
              Precision precision) {
    if (precision == FP32 || depth == 0)
        return multiply_panels<FORM, FP32>(out, a, b, rows, columns, depth, mode);
    // The factors are rounded in pieces that stay in the first-level cache.
    constexpr Index SIDE = 64, HEIGHT = 48;
    alignas(LINE_BYTES) float memory[2][SIDE * SIDE];
    const Rows left{memory[0], FORM == PLAIN ? SIDE : HEIGHT}, right{memory[1], SIDE};
    for (Index k = 0; k < depth; k += 2 * SIDE, mode = ACCUMULATE) {
        const Index deep = std::min(2 * SIDE, depth - k);
        for (Index column = 0; column < columns; column += SIDE) {
            const Index wide = std::min(SIDE, columns - column);
            pair_rows(right, b.from_row(k).from_column(column), deep, wide);
            for (Index row = 0; row < rows; row += HEIGHT) {
                const Index high = std::min(HEIGHT, rows - row);
                FORM == PLAIN ? pair_columns(left, a.from_row(row).from_column(k), high, deep)
                              : pair_rows(left, a.from_row(k).from_column(row), deep, high);
                multiply_panels<FORM, BF16>(out.from_row(row).from_column(column), left, right, high, wide,
                                            (deep + 1) / 2, mode);
            }
        }
    }
}

inline void transpose(Rows out, Rows square, Index side) {
    for (Index first = 0; first < side; first += 8)
        for (Index column = 0; column < side; ++column)
            UNROLL for (int row = 0; row < 8; ++row) out[column][first + row] = square[first + row][column];
}

INLINE void fill_zero(float* to, Index count) { std::memset(to, 0, count * sizeof(float)); }

// The sum of `parts` arrays of `count` floats, `stride` apart. `to` may be the first of them.
inline void sum_parts(float* to, const float* first, Index count, Index parts, Index stride) {
    for (Index i = 0; i < count; i += LANES) {
        Vec sum = load(first + i);
        for (Index part = 1; part < parts; ++part) sum += load(first + part * stride + i);
        store(to + i, sum);
    }
}
