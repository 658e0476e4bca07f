// Landmark attention. A tile's 64 queries lie along the lanes, so a softmax needs no sum across a vector.
#pragma once

#include <algorithm>
#include <cmath>

#include "matrix.h"
#include "schedule.h"

namespace landmark {

constexpr Index SIDE = 8, QUERIES = SIDE * SIDE;
constexpr Index BLOCK = 96;  // keys in one step: their scores and rows stay in the first-level cache

// (batch, h, rows, columns), in which only the columns need be dense.
template <class T>
struct Array {
    T* data;
    Index image_stride, head_stride, row_stride;
};

// Mirrors `ops/landmark/native.py`. "Shared" keys are those that every tile sees: landmarks and prefix tokens.
struct Call {
    Index batch, heads, tokens, head_width, shared, height, width, window, threads;
    Array<float> q, k, v, shared_k, shared_v, bias, y, log_sum;
    Array<float> grad_q, grad_k, grad_v, grad_shared_k, grad_shared_v, grad_y;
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

#define FOR_QUERIES(i) UNROLL for (Index i = 0; i < QUERIES; i += LANES)

INLINE void copy_row(float* to, const float* from, Index count) {
    for (Index c = 0; c < count; c += LANES) store(to + c, load_first(from + c, count - c));
}

INLINE void add_row(float* to, const float* from, Index count) {
    for (Index c = 0; c < count; c += LANES)
        store_first(to + c, load_first(to + c, count - c) + load_first(from + c, count - c), count - c);
}

// One thread's memory. `columns` matrices are d × 64, and `rows` ones have a padded row for each token.
struct Scratch {
    Rows q_columns, y_columns, grad_y_columns, q_rows, grad_y_rows, k_rows, v_rows, scores, grad_scores;

    Scratch() = default;
    Scratch(Arena& arena, Index padded) {
        for (Rows* x : {&q_columns, &y_columns, &grad_y_columns}) *x = {arena.take(padded * QUERIES), QUERIES};
        for (Rows* x : {&q_rows, &grad_y_rows, &k_rows, &v_rows}) *x = {arena.take(BLOCK * padded), padded};
        for (Rows* x : {&scores, &grad_scores}) *x = {arena.take(BLOCK * QUERIES), QUERIES};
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

// A tile's queries, and the keys that they see: first the window, then the shared ones.
struct Square {
    const Call& p;
    Index slice, index, top, left, window_top, window_left, window_width, near, keys;

    Square(const Call& p, Index slice, Index index) : p(p), slice(slice), index(index) {
        const Index across = divide_up(p.width, SIDE);
        top = index / across * SIDE, left = index % across * SIDE;
        window_top = window_start(top, p.height), window_left = window_start(left, p.width);
        window_width = std::min(p.window, p.width);
        near = std::min(p.window, p.height) * window_width, keys = near + p.shared;
    }

    Index window_start(Index start, Index length) const {
        return std::max<Index>(0, std::min(start - (p.window - SIDE) / 2, length - p.window));
    }

    // visit(lane, token), for the queries inside the grid.
    template <class Visit>
    INLINE void each_query(const Visit& visit) const {
        for (Index row = top; row < std::min(top + SIDE, p.height); ++row)
            for (Index column = left; column < std::min(left + SIDE, p.width); ++column)
                visit((row - top) * SIDE + column - left, row * p.width + column);
    }

    // visit(i, row), for the rows of keys `first + i` in the pair of arrays that holds them.
    template <class Visit>
    INLINE void each_key(Index first, Index count, const Array<float>& grid, const Array<float>& shared,
                         const Visit& visit) const {
        const Rows on_grid = p.rows(grid, slice), on_shared = p.rows(shared, slice);
        Index row = first / window_width, column = first % window_width;
        for (Index i = 0; i < count; ++i) {
            visit(i, first + i < near ? on_grid[(window_top + row) * p.width + window_left + column]
                                      : on_shared[first + i - near]);
            if (++column == window_width) column = 0, ++row;
        }
    }

    void load_columns(Rows to, const Array<float>& from, float factor) const {
        const Rows rows = p.rows(from, slice);
        fill_zero(to.data, p.head_width * QUERIES);
        each_query([&](Index lane, Index token) {
            for (Index c = 0; c < p.head_width; ++c) to[c][lane] = factor * rows[token][c];
        });
    }

    void store_columns(const Array<float>& to, Rows from, const float* factors) const {
        const Rows rows = p.rows(to, slice);
        each_query([&](Index lane, Index token) {
            for (Index c = 0; c < p.head_width; ++c) rows[token][c] = factors[lane] * from[c][lane];
        });
    }

    // Gather a block of keys and values, and leave its logits in `scores`.
    void score(const Scratch& s, Index first, Index count) const {
        const Index d = p.head_width;
        each_key(first, count, p.k, p.shared_k, [&](Index i, float* row) { copy_row(s.k_rows[i], row, d); });
        each_key(first, count, p.v, p.shared_v, [&](Index i, float* row) { copy_row(s.v_rows[i], row, d); });
        multiply<PLAIN>(s.scores, s.k_rows, s.q_columns, count, QUERIES, d, OVERWRITE);
        const float* bias = p.row(p.bias, slice, index);
        for (Index key = std::max(first, near); key < first + count; ++key)
            FOR_QUERIES(i) add_to(s.scores[key - first] + i, splat(bias[key - near]));
    }
};

// The softmax runs block by block, and rescales what it has whenever the largest logit grows.
inline void forward_tile(const Square& tile, const Scratch& s) {
    const Call& p = tile.p;
    float largest[QUERIES], sum[QUERIES] = {};
    std::fill_n(largest, QUERIES, -INFINITY);
    tile.load_columns(s.q_columns, p.q, p.scale);
    fill_zero(s.y_columns.data, p.head_width * QUERIES);
    for (Index first = 0; first < tile.keys; first += BLOCK) {
        const Index count = std::min(BLOCK, tile.keys - first);
        tile.score(s, first, count);
        for (Index i = 0; i < QUERIES; i += LANES) {
            Vec top = load(largest + i);
            for (Index key = 0; key < count; ++key) top = larger(top, load(s.scores[key] + i));
            const Vec shrink = exp_nonpositive(load(largest + i) - top);
            Vec total = load(sum + i) * shrink;
            for (Index key = 0; key < count; ++key) {
                const Vec weight = exp_nonpositive(load(s.scores[key] + i) - top);
                store(s.scores[key] + i, weight), total += weight;
            }
            store(largest + i, top), store(sum + i, total);
            for (Index c = 0; c < p.head_width; ++c) store(s.y_columns[c] + i, load(s.y_columns[c] + i) * shrink);
        }
        multiply<TRANSPOSED>(s.y_columns, s.v_rows, s.scores, p.head_width, QUERIES, count, ACCUMULATE);
    }
    const Rows log_sum = p.rows(p.log_sum, tile.slice);
    tile.each_query([&](Index lane, Index token) {
        *log_sum[token] = largest[lane] + std::log(sum[lane]), sum[lane] = 1 / sum[lane];
    });
    tile.store_columns(p.y, s.y_columns, sum);
}

// Adds to the gradients of the keys and values, so one thread must take all the tiles of a head.
inline void backward_tile(const Square& tile, const Scratch& s) {
    const Call& p = tile.p;
    const Index d = p.head_width, padded = p.padded();
    const Rows y = p.rows(p.y, tile.slice), log_sums = p.rows(p.log_sum, tile.slice);
    const Rows grad_q = s.y_columns;
    float log_sum[QUERIES], overlap[QUERIES] = {}, scales[QUERIES];
    std::fill_n(log_sum, QUERIES, INFINITY);  // so that a lane outside the grid has no weight
    std::fill_n(scales, QUERIES, p.scale);
    tile.load_columns(s.q_columns, p.q, p.scale), tile.load_columns(s.grad_y_columns, p.grad_y, 1);
    for (Rows x : {grad_q, s.q_rows, s.grad_y_rows}) fill_zero(x.data, padded * QUERIES);
    tile.each_query([&](Index lane, Index token) {
        log_sum[lane] = *log_sums[token];
        for (Index c = 0; c < d; ++c) {
            s.q_rows[lane][c] = s.q_columns[c][lane], s.grad_y_rows[lane][c] = s.grad_y_columns[c][lane];
            overlap[lane] += s.grad_y_rows[lane][c] * y[token][c];
        }
    });
    for (Index first = 0; first < tile.keys; first += BLOCK) {
        const Index count = std::min(BLOCK, tile.keys - first);
        tile.score(s, first, count);
        multiply<PLAIN>(s.grad_scores, s.v_rows, s.grad_y_columns, count, QUERIES, d, OVERWRITE);
        for (Index key = 0; key < count; ++key) FOR_QUERIES(i) {
                const Vec weight = exp_nonpositive(load(s.scores[key] + i) - load(log_sum + i));
                store(s.scores[key] + i, weight);
                store(s.grad_scores[key] + i, weight * (load(s.grad_scores[key] + i) - load(overlap + i)));
            }
        multiply<TRANSPOSED>(grad_q, s.k_rows, s.grad_scores, d, QUERIES, count, ACCUMULATE);
        multiply<PLAIN>(s.k_rows, s.grad_scores, s.q_rows, count, padded, QUERIES, OVERWRITE);
        multiply<PLAIN>(s.v_rows, s.scores, s.grad_y_rows, count, padded, QUERIES, OVERWRITE);
        tile.each_key(first, count, p.grad_k, p.grad_shared_k,
                      [&](Index i, float* row) { add_row(row, s.k_rows[i], d); });
        tile.each_key(first, count, p.grad_v, p.grad_shared_v,
                      [&](Index i, float* row) { add_row(row, s.v_rows[i], d); });
    }
    tile.store_columns(p.grad_q, grad_q, scales);
}

inline void forward(const Call& p) {
    in_parallel(p, p.batch * p.heads * p.tiles(), [&](Index job, const Scratch& s) {
        forward_tile(Square(p, job / p.tiles(), job % p.tiles()), s);
    });
}

inline void backward(const Call& p) {
    in_parallel(p, p.batch * p.heads, [&](Index slice, const Scratch& s) {
        for (Index tile = 0; tile < p.tiles(); ++tile) backward_tile(Square(p, slice, tile), s);
    });
}

// members = argmax over the rows of `shared_k`, of k · row + bias.
inline void nearest(const Call& p) {
    const Index groups = divide_up(p.tokens, QUERIES);
    in_parallel(p, p.batch * p.heads * groups, [&](Index job, const Scratch& s) {
        const Index slice = job / groups, start = job % groups * QUERIES;
        const Index lanes = std::min(QUERIES, p.tokens - start);
        const Rows k = p.rows(p.k, slice), directions = p.rows(p.shared_k, slice), bias = p.rows(p.bias, slice);
        for (Index lane = 0; lane < QUERIES; ++lane) {
            const float* key = k[start + std::min(lane, lanes - 1)];
            for (Index c = 0; c < p.head_width; ++c) s.q_columns[c][lane] = key[c];
        }
        Vec largest[QUERIES / LANES];
        IntVec best[QUERIES / LANES] = {};
        for (Vec& x : largest) x = splat(-INFINITY);
        for (Index first = 0; first < p.shared; first += BLOCK) {
            const Index count = std::min(BLOCK, p.shared - first);
            const Rows block{directions[first], directions.stride};
            multiply<PLAIN>(s.scores, block, s.q_columns, count, QUERIES, p.head_width, OVERWRITE);
            for (Index m = 0; m < count; ++m) FOR_QUERIES(i) {
                    const Vec score = load(s.scores[m] + i) + *bias[first + m];
                    best[i / LANES] = score > largest[i / LANES] ? int32_t(first + m) : best[i / LANES];
                    largest[i / LANES] = larger(score, largest[i / LANES]);
                }
        }
        for (Index lane = 0; lane < lanes; ++lane)
            *p.row(p.members, slice, start + lane) = best[lane / LANES][lane % LANES];
    });
}

// Adds each row of `k` to its member's row of `shared_k`.
inline void sums(const Call& p) {
    in_parallel(p, p.batch * p.heads, [&](Index slice, const Scratch&) {
        const Rows from = p.rows(p.k, slice), to = p.rows(p.shared_k, slice);
        const int64_t* members = p.row(p.members, slice, 0);
        for (Index token = 0; token < p.tokens; ++token) {
            const Index member = members[token * p.members.row_stride];
            if (0 <= member && member < p.shared) add_row(to[member], from[token], p.head_width);
        }
    });
}

}  // namespace landmark
