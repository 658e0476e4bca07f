// Landmark attention's softmax. A tile's 64 queries lie along the lanes, so it needs no sum across a vector.
#pragma once

#include "landmark_call.h"

namespace landmark {

// A tile's queries, and the keys that they see: first the window, then the shared ones.
struct Square {
    const Call& p;
    Index slice, index, top, left, window_top, window_left, window_width, near, keys;
    Index lanes;  // its queries in whole vectors: fewer at the border

    Square(const Call& p, Index slice, Index index) : p(p), slice(slice), index(index) {
        const Index across = divide_up(p.width, SIDE);
        top = index / across * SIDE, left = index % across * SIDE;
        window_top = window_start(top, p.height), window_left = window_start(left, p.width);
        window_width = std::min(p.window, p.width);
        near = std::min(p.window, p.height) * window_width, keys = near + p.shared;
        lanes = divide_up(std::min(SIDE, p.height - top) * std::min(SIDE, p.width - left), LANES) * LANES;
    }

    Index window_start(Index start, Index length) const {
        return std::max<Index>(0, std::min(start - (p.window - SIDE) / 2, length - p.window));
    }

    bool is_landmark(Index key) const { return near <= key && key < near + p.landmarks; }

    // visit(lane, token), for the queries inside the grid.
    template <class Visit>
    INLINE void each_query(const Visit& visit) const {
        for (Index lane = 0, row = top; row < std::min(top + SIDE, p.height); ++row)
            for (Index column = left; column < std::min(left + SIDE, p.width); ++column)
                visit(lane++, row * p.width + column);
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
        each_query([&](Index, Index token) { prefetch_row(rows[token], p.head_width); });
        fill_zero(to.data, p.head_width * PITCH);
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
        multiply<PLAIN>(s.scores, s.k_rows, s.q_columns, count, lanes, d, OVERWRITE);
        const float* bias = p.row(p.bias, slice, index);
        for (Index key = std::max(first, near); key < first + count; ++key)
            for (Index i = 0; i < lanes; i += LANES) add_to(s.scores[key - first] + i, splat(bias[key - near]));
    }
};

// The cache lines that the next tile will want, to be fetched one by one between this tile's exponentials.
struct Upcoming {
    static constexpr Index CAPACITY = 4096;  // more are dropped, which costs only time
    const float* lines[CAPACITY];
    Index count = 0, next = 0;

    explicit Upcoming(const Square& current) {
        const Call& p = current.p;
        if (current.index + 1 == p.tiles()) return;
        const Square tile(p, current.slice, current.index + 1);
        const Rows q = p.rows(p.q, tile.slice), y = p.rows(p.y, tile.slice);
        const auto add = [&](Index, const float* row) {
            for (Index c = 0; c < p.head_width && count < CAPACITY; c += LINE) lines[count++] = row + c;
        };
        tile.each_query([&](Index lane, Index token) { add(lane, q[token]), add(lane, y[token]); });
        tile.each_key(0, tile.near, p.k, p.shared_k, add), tile.each_key(0, tile.near, p.v, p.shared_v, add);
    }

    INLINE void fetch_one() {
        if (next < count) __builtin_prefetch(lines[next++], 0, 2);
    }
};

// The softmax runs block by block, and rescales what it has whenever the largest logit grows.
inline void forward_tile(const Square& tile, const Scratch& s) {
    const Call& p = tile.p;
    float largest[QUERIES], sum[QUERIES] = {}, on_landmarks[QUERIES] = {};
    std::fill_n(largest, QUERIES, -INFINITY);
    Upcoming upcoming(tile);
    tile.load_columns(s.q_columns, p.q, p.scale);
    fill_zero(s.y_columns.data, p.head_width * PITCH);
    for (Index first = 0; first < tile.keys; first += BLOCK) {
        const Index count = std::min(BLOCK, tile.keys - first);
        tile.score(s, first, count);
        for (Index i = 0; i < tile.lanes; i += LANES) {
            Vec top = load(largest + i);
            for (Index key = 0; key < count; ++key) top = larger(top, load(s.scores[key] + i));
            const Vec shrink = exp_nonpositive(load(largest + i) - top);
            Vec total = load(sum + i) * shrink, part = load(on_landmarks + i) * shrink;
            for (Index key = 0; key < count; ++key) {
                const Vec weight = exp_nonpositive(load(s.scores[key] + i) - top);
                store(s.scores[key] + i, weight), total += weight;
                if (tile.is_landmark(first + key)) part += weight;
                upcoming.fetch_one();
            }
            store(largest + i, top), store(sum + i, total), store(on_landmarks + i, part);
            for (Index c = 0; c < p.head_width; ++c) store(s.y_columns[c] + i, load(s.y_columns[c] + i) * shrink);
        }
        multiply<TRANSPOSED>(s.y_columns, s.v_rows, s.scores, p.head_width, tile.lanes, count, ACCUMULATE);
    }
    const Rows log_sum = p.rows(p.log_sum, tile.slice), share = p.rows(p.share, tile.slice);
    tile.each_query([&](Index lane, Index token) {
        *log_sum[token] = largest[lane] + std::log(sum[lane]), sum[lane] = 1 / sum[lane];
        *share[token] = on_landmarks[lane] * sum[lane];
    });
    tile.store_columns(p.y, s.y_columns, sum);
}

// Adds to the gradients of the keys and values, so one thread must take all the tiles of a head.
inline void backward_tile(const Square& tile, const Scratch& s) {
    const Call& p = tile.p;
    const Index d = p.head_width, padded = p.padded();
    const Rows y = p.rows(p.y, tile.slice), log_sums = p.rows(p.log_sum, tile.slice);
    const Rows grad_q = s.y_columns;
    float log_sum[QUERIES], overlap[QUERIES] = {}, grad_share[QUERIES] = {}, scales[QUERIES];
    std::fill_n(log_sum, QUERIES, INFINITY);  // so that a lane outside the grid has no weight
    std::fill_n(scales, QUERIES, p.scale);
    tile.load_columns(s.q_columns, p.q, p.scale), tile.load_columns(s.grad_y_columns, p.grad_y, 1);
    fill_zero(grad_q.data, d * PITCH);
    for (Rows x : {s.q_rows, s.grad_y_rows}) fill_zero(x.data, tile.lanes * x.stride);
    tile.each_query([&](Index lane, Index token) {
        log_sum[lane] = *log_sums[token], grad_share[lane] = *p.row(p.grad_share, tile.slice, token);
        overlap[lane] = grad_share[lane] * *p.row(p.share, tile.slice, token);
        for (Index c = 0; c < d; ++c) {
            s.q_rows[lane][c] = s.q_columns[c][lane], s.grad_y_rows[lane][c] = s.grad_y_columns[c][lane];
            overlap[lane] += s.grad_y_rows[lane][c] * y[token][c];
        }
    });
    for (Index first = 0; first < tile.keys; first += BLOCK) {
        const Index count = std::min(BLOCK, tile.keys - first);
        tile.score(s, first, count);
        multiply<PLAIN>(s.grad_scores, s.v_rows, s.grad_y_columns, count, tile.lanes, d, OVERWRITE);
        for (Index key = 0; key < count; ++key)
            for (Index i = 0; i < tile.lanes; i += LANES) {
                const Vec weight = exp_nonpositive(load(s.scores[key] + i) - load(log_sum + i));
                store(s.scores[key] + i, weight);
                if (tile.is_landmark(first + key)) add_to(s.grad_scores[key] + i, load(grad_share + i));
                store(s.grad_scores[key] + i, weight * (load(s.grad_scores[key] + i) - load(overlap + i)));
            }
        multiply<TRANSPOSED>(grad_q, s.k_rows, s.grad_scores, d, tile.lanes, count, ACCUMULATE);
        multiply<PLAIN>(s.k_rows, s.grad_scores, s.q_rows, count, padded, tile.lanes, OVERWRITE);
        multiply<PLAIN>(s.v_rows, s.scores, s.grad_y_rows, count, padded, tile.lanes, OVERWRITE);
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

}  // namespace landmark
