// Work on a tile's rows and their neighbours. A plane is TILE floats, one per token; tap t has plane t.
#pragma once

#include <limits>

#include "matrix.h"
#include "tile.h"

// Calls visit(tap, offset in the halo, dy, dx) over a square stencil.
template <class Width, class Visit>
INLINE void for_taps(Width width, const Tile& tile, Index size, const Visit& visit) {
    const Index reach = size / 2;
    for (Index tap = 0, dy = -reach; dy <= reach; ++dy)
        for (Index dx = -reach; dx <= reach; ++dx)
            visit(tap++, (dy * tile.pitch + dx) * width.padded, dy, dx);
}

// plane[i] = left(i) · right(i)
template <class Width, class Left, class Right>
INLINE void dot_rows(Width width, float* plane, Index count, const Left& left, const Right& right) {
    for (Index group = 0; group < count; group += LANES) {
        store(plane + group, sum_each([&](int i) LAMBDA {
                  const float *a = left(group + i), *b = right(group + i);
                  Vec sum = load(a) * load(b);
                  UNROLL for (Index c = LANES; c < width.padded; c += LANES) sum += load(a + c) * load(b + c);
                  return sum;
              }));
    }
}

template <class Width>
void dot_rows(Width width, float* plane, Index count, Rows left, Rows right) {
    dot_rows(
        width, plane, count, [=](Index i) LAMBDA { return left[i]; },
        [=](Index i) LAMBDA { return right[i]; });
}

// planes[tap][i] = rows[i] · (neighbour `tap` of token i)
template <class Width>
void dot_neighbours(Width width, const Tile& tile, Index size, float* planes, Rows rows, const float* halo) {
    for (Index group = 0; group < tile.count; group += LANES) {
        const Rows left{rows[group], rows.stride};
        const Index* offsets = tile.halo_offset + group;
        for_taps(width, tile, size, [&](Index tap, Index offset, Index, Index) LAMBDA {
            dot_rows(
                width, planes + tap * TILE + group, LANES, [&](Index i) LAMBDA { return left[i]; },
                [&](Index i) LAMBDA { return halo + offset + offsets[i]; });
        });
    }
}

// The softmax across planes, times `share`.
inline void softmax_planes(float* planes, Index plane_count, Index count, float share) {
    for (float* first = planes; first < planes + count; first += LANES) {
        Vec largest = load(first), sum{};
        for (Index t = 1; t < plane_count; ++t) largest = larger(largest, load(first + t * TILE));
        for (Index t = 0; t < plane_count; ++t) {
            const Vec weight = exp_nonpositive(load(first + t * TILE) - largest);
            store(first + t * TILE, weight);
            sum += weight;
        }
        const Vec factor = share / sum;
        for (Index t = 0; t < plane_count; ++t) store(first + t * TILE, load(first + t * TILE) * factor);
    }
}

// The local branch's attention weights, times `share`.
template <class Width>
void local_weights(Width width, const Problem& p, const Tile& tile, float* planes, Rows q,
                   const float* k_halo, float share) {
    dot_neighbours(width, tile, tile.window, planes, q, k_halo);
    const float temperature = 1 / __builtin_sqrtf(width.real), height = p.height, grid_width = p.width;
    for (Index i = 0; i < tile.count; i += LANES) {
        for_taps(width, tile, tile.window, [&](Index tap, Index, Index dy, Index dx) LAMBDA {
            const Vec outside = splat(-std::numeric_limits<float>::infinity());
            const Vec row = load(tile.row + i) + float(dy), column = load(tile.column + i) + float(dx);
            Vec logit = load(planes + tap * TILE + i) * temperature;
            if (dy) logit = (dy < 0 ? row < 0 : row >= height) ? outside : logit;
            if (dx) logit = (dx < 0 ? column < 0 : column >= grid_width) ? outside : logit;
            store(planes + tap * TILE + i, logit);
        });
    }
    softmax_planes(planes, tile.taps(), tile.count, share);
}

// out[i] += Σ over taps of planes[tap][i] times that neighbour, in blocks of RUN vectors.
template <class Width>
void add_weighted_neighbours(Width width, const Tile& tile, Rows out, const float* halo,
                             const float* planes) {
    constexpr int VECTORS = Width::STEP / LANES < 4 ? Width::STEP / LANES : 4, TOKENS = RUN / VECTORS;
    for (Index group = 0; group < tile.count; group += TOKENS) {
        for (Index c = 0; c < width.padded; c += VECTORS * LANES) {
            Vec sums[TOKENS][VECTORS];
            const float* centres[TOKENS];
            UNROLL for (int i = 0; i < TOKENS; ++i) {
                centres[i] = halo + tile.halo_offset[group + i] + c;
                UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] = load(out[group + i] + c + j * LANES);
            }
            for_taps(width, tile, tile.window, [&](Index tap, Index offset, Index, Index) LAMBDA {
                UNROLL for (int i = 0; i < TOKENS; ++i) {
                    const Vec weight = splat(planes[tap * TILE + group + i]);
                    UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] +=
                        weight * load(centres[i] + offset + j * LANES);
                }
            });
            UNROLL for (int i = 0; i < TOKENS; ++i) UNROLL for (int j = 0; j < VECTORS; ++j)
                store(out[group + i] + c + j * LANES, sums[i][j]);
        }
    }
}

// Slides SPAN taps at a time along runs of a row, so that each neighbour is loaded once for all of them.
template <int SPAN, int TOKENS, class Width>
void convolve_runs(Width width, const Tile& tile, Rows out, const float* halo, const float* filter,
                   Index step) {
    const Index size = tile.conv_size, corner = -(size / 2) * (tile.pitch + 1) * width.padded;
    for (Index line = 0; line < tile.count; line += tile.columns) {
        for (Index first = line; first < line + tile.columns; first += TOKENS) {
            FOR_CHANNELS(c) {
                Vec sums[TOKENS] = {};
                for (Index dy = 0; dy < size; ++dy) {
                    for (Index dx = 0; dx < (SPAN > 1 ? SPAN : size); dx += SPAN) {
                        const float* from = halo + tile.halo_offset[first] + corner +
                                            (dy * tile.pitch + dx) * width.padded + c;
                        Vec weights[SPAN];
                        UNROLL for (int j = 0; j < SPAN; ++j) weights[j] =
                            load(filter + (dy * size + dx + j) * step + c);
                        UNROLL for (int i = 0; i < TOKENS + SPAN - 1; ++i) {
                            const Vec x = load(from + i * width.padded);
                            UNROLL for (int j = 0; j < SPAN; ++j) if (i - j >= 0 && i - j < TOKENS)
                                sums[i - j] += weights[j] * x;
                        }
                    }
                }
                UNROLL for (int i = 0; i < TOKENS; ++i) if (first + i < line + tile.columns)
                    add_to(out[first + i] + c, sums[i]);
            }
        }
    }
}

// `filter` is (taps, padded). The transposed form carries gradients back.
template <class Width>
void add_convolution(Width width, const Tile& tile, Rows out, const float* halo, const float* filter,
                     Form form) {
    const Index step = form == PLAIN ? width.padded : -width.padded;
    if (form == TRANSPOSED) filter += (tile.conv_size * tile.conv_size - 1) * width.padded;
    if (tile.conv_size != 5) return convolve_runs<1, RUN>(width, tile, out, halo, filter, step);
    if (tile.columns <= RUN / 2) return convolve_runs<5, RUN / 2>(width, tile, out, halo, filter, step);
    convolve_runs<5, RUN>(width, tile, out, halo, filter, step);
}

// filter[tap] += Σ over tokens of grad[i] times that neighbour
template <class Width>
void add_filter_gradient(Width width, const Tile& tile, float* filter, Rows grad, const float* halo) {
    constexpr int AT_ONCE = 5;
    const Index size = tile.conv_size, reach = size / 2;
    FOR_CHANNELS(c) {
        for (Index row = 0; row < size; ++row) {
            for (Index first = 0; first < size; first += AT_ONCE) {
                const float* taps[AT_ONCE];
                UNROLL for (int j = 0; j < AT_ONCE; ++j) taps[j] =
                    halo +
                    ((row - reach) * tile.pitch + std::min(first + j, size - 1) - reach) * width.padded + c;
                Vec sums[AT_ONCE] = {};
                for (Index i = 0; i < tile.count; ++i) {
                    const Vec g = load(grad[i] + c);
                    UNROLL for (int j = 0; j < AT_ONCE; ++j) sums[j] +=
                        g * load(taps[j] + tile.halo_offset[i]);
                }
                UNROLL for (int j = 0; j < AT_ONCE; ++j) if (first + j < size)
                    add_to(filter + (row * size + first + j) * width.padded + c, sums[j]);
            }
        }
    }
}

template <class Width>
void copy_centres(Width width, const Tile& tile, Rows out, const float* halo) {
    for (Index i = 0; i < tile.count; ++i)
        EACH_CHANNEL(c) store(out[i] + c, load(halo + tile.halo_offset[i] + c));
}

// out[i] = plane[i] rows[i]
template <class Width>
void scale_rows(Width width, Rows out, Rows rows, const float* plane, Index count) {
    for (Index i = 0; i < count; ++i)
        EACH_CHANNEL(c) store(out[i] + c, load(rows[i] + c) * plane[i]);
}

// total += Σ plane[i] rows[i]; a null plane stands for ones.
template <class Width>
void add_weighted_sum(Width width, float* total, Rows rows, const float* plane, Index count) {
    FOR_CHANNELS(c) {
        Vec sums[4] = {};
        for (Index i = 0; i < count; i += 4)
            UNROLL for (int j = 0; j < 4; ++j) if (i + j < count) sums[j] +=
                load(rows[i + j] + c) * (plane ? plane[i + j] : 1);
        add_to(total + c, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
}
