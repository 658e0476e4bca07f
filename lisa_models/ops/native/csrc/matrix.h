// Products of small matrices whose rows are whole vectors.
#pragma once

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

// One block of the product, held in registers. Each step may fetch one cache line, from `ahead` on.
template <Form FORM, int ROWS, int VECTORS, bool FETCH>
INLINE void multiply_block(Rows out, Rows a, Rows b, Index depth, Mode mode, const char* ahead) {
    Vec sums[ROWS][VECTORS] = {};
    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
        if (FETCH) __builtin_prefetch(ahead + k * LINE_BYTES);
        Vec right[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; ++j) right[j] = load(b[k] + j * LANES);
        UNROLL for (int i = 0; i < ROWS; ++i) {
            const Vec left = splat(FORM == PLAIN ? a[i][k] : a[k][i]);
            UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] += left * right[j];
        }
    }
    const auto finish = [&](const auto& write) LAMBDA {
        UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (int j = 0; j < VECTORS; ++j)
            write(out[i] + j * LANES, sums[i][j]);
    };
    mode == ACCUMULATE ? finish(add_to) : finish([](float* to, Vec x) LAMBDA { store(to, x); });
}

template <Form FORM, int ROWS, int VECTORS>
void multiply_panel(Rows out, Rows a, Rows b, Index row, Index rows, Index depth, Mode mode) {
    Lookahead& ahead = lookahead;
    for (; row + ROWS <= rows; row += ROWS) {
        const Rows left = FORM == PLAIN ? Rows{a[row], a.stride} : a.from_column(row);
        const Rows to{out[row], out.stride};
        if (const char* lines = ahead.take(depth))
            multiply_block<FORM, ROWS, VECTORS, true>(to, left, b, depth, mode, lines);
        else
            multiply_block<FORM, ROWS, VECTORS, false>(to, left, b, depth, mode, nullptr);
    }
    if constexpr (ROWS > 1) {
        constexpr int FEWER = ROWS > 4 ? 4 : ROWS / 2;
        if (row < rows) multiply_panel<FORM, FEWER, VECTORS>(out, a, b, row, rows, depth, mode);
    }
}

// out (rows x columns) = a b or aᵀ b, where b is depth x columns.
template <Form FORM>
void multiply(Rows out, Rows a, Rows b, Index rows, Index columns, Index depth, Mode mode) {
    constexpr bool MANY_REGISTERS = LANES == 16;  // 32 of them, against 16
    Index column = 0;
    if constexpr (MANY_REGISTERS) {
        for (; column + 4 * LANES <= columns; column += 4 * LANES)
            multiply_panel<FORM, 6, 4>(out.from_column(column), a, b.from_column(column), 0, rows, depth,
                                       mode);
    }
    for (; column + 2 * LANES <= columns; column += 2 * LANES) {
        constexpr int ROWS = MANY_REGISTERS ? 8 : 6;
        multiply_panel<FORM, ROWS, 2>(out.from_column(column), a, b.from_column(column), 0, rows, depth,
                                      mode);
    }
    if (column < columns)
        multiply_panel<FORM, 8, 1>(out.from_column(column), a, b.from_column(column), 0, rows, depth, mode);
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
