// What landmark attention's kernels share: their arguments, their memory and their threads.
#pragma once

#include <algorithm>
#include <cmath>

#include "matrix.h"
#include "schedule.h"

namespace landmark {

constexpr Index SIDE = 8, QUERIES = SIDE * SIDE;
constexpr Index BLOCK = 96;  // keys in one step: their scores and rows stay in the first-level cache
constexpr Index PITCH = QUERIES + LINE;  // rows a power of two apart would crowd a few of the cache's sets

// (batch, h, rows, columns), in which only the columns need be dense.
template <class T>
struct Array {
    T* data;
    Index image_stride, head_stride, row_stride;
};

// Mirrors `ops/landmark/native.py`. "Shared" keys are those that every tile sees: landmarks and prefix tokens.
struct Call {
    Index batch, heads, tokens, head_width, shared, height, width, window, landmarks, threads;
    Array<float> q, k, v, shared_k, shared_v, bias, y, share, log_sum, grad_y, grad_share;
    Array<float> grad_q, grad_k, grad_v, grad_shared_k, grad_shared_v;
    Array<int64_t> members;
    float scale;

    Index padded() const { return divide_up(head_width, 16) * 16; }
    Index tiles() const { return divide_up(height, SIDE) * divide_up(width, SIDE); }

    // `slice` counts the heads of all images.
    template <class T>
    T* row(const Array<T>& x, Index slice, Index row) const {
        return x.data + slice / heads * x.image_stride + slice % heads * x.head_stride + row * x.row_stride;
    }
    Rows rows(const Array<float>& x, Index slice) const { return {row(x, slice, 0), x.row_stride}; }
};

INLINE void copy_row(float* to, const float* from, Index count) {
    std::memcpy(to, from, count * sizeof(float));
}

INLINE void add_row(float* to, const float* from, Index count) {
    Index c = 0;
    for (; c + LANES <= count; c += LANES) add_to(to + c, load(from + c));
    for (; c < count; ++c) to[c] += from[c];
}

// A head's rows are short and far apart, so the processor's own prefetcher finds them too late.
INLINE void prefetch_row(const float* row, Index count) {
    for (Index c = 0; c < count; c += LINE) __builtin_prefetch(row + c);
}

// One thread's memory. `columns` matrices are d × 64, and `rows` ones have a padded row for each token.
struct Scratch {
    Rows q_columns, y_columns, grad_y_columns, q_rows, grad_y_rows, k_rows, v_rows, scores, grad_scores;

    Scratch() = default;
    Scratch(Arena& arena, Index padded) {
        for (Rows* x : {&q_columns, &y_columns, &grad_y_columns}) *x = {arena.take(padded * PITCH), PITCH};
        for (Rows* x : {&q_rows, &grad_y_rows, &k_rows, &v_rows}) *x = {arena.take(BLOCK * (padded + LINE)), padded + LINE};
        for (Rows* x : {&scores, &grad_scores}) *x = {arena.take(BLOCK * PITCH), PITCH};
    }
};

// The division of the jobs is static, and each writes its own rows, so results repeat exactly.
template <class Work>
void in_parallel(const Call& p, Index jobs, const Work& work) {
    const Index threads = std::max<Index>(1, std::min(p.threads, jobs));
    std::unique_ptr<Scratch[]> scratch(new Scratch[threads]);
    Arena arena;
    arena.build([&] {
        for (Index thread = 0; thread < threads; ++thread) scratch[thread] = Scratch(arena, p.padded());
    });
#pragma omp parallel num_threads(threads)
    {
        const FlushDenormals flush;
#pragma omp for schedule(static)
        for (Index job = 0; job < jobs; ++job) work(job, scratch[omp_get_thread_num()]);
    }
}

}  // namespace landmark
