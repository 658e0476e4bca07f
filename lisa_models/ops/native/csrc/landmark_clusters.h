// The two halves of a k-means step.
#pragma once

#include "landmark_call.h"

namespace landmark {

// members = argmax over the rows of `shared_k`, of k · row + bias.
inline void nearest(const Call& p) {
    const Index groups = divide_up(p.tokens, QUERIES);
    in_parallel(p, p.batch * p.heads * groups, [&](Index job, const Scratch& s) {
        const Index slice = job / groups, start = job % groups * QUERIES;
        const Index lanes = std::min(QUERIES, p.tokens - start);
        const Rows k = p.rows(p.k, slice), directions = p.rows(p.shared_k, slice), bias = p.rows(p.bias, slice);
        for (Index lane = 0; lane < lanes; ++lane) prefetch_row(k[start + lane], p.head_width);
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
            for (Index m = 0; m < count; ++m)
                UNROLL for (Index i = 0; i < QUERIES; i += LANES) {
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
            prefetch_row(from[std::min(token + 12, p.tokens - 1)], p.head_width);
            const Index member = members[token * p.members.row_stride];
            if (0 <= member && member < p.shared) add_row(to[member], from[token], p.head_width);
        }
    });
}

}  // namespace landmark
