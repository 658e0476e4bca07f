// Landmark attention for one head: a step of k-means, and the softmax of given groups of queries.
//
// Queries lie along the lanes, or groups do, so nothing needs a sum across a vector. No result depends on
// which thread computes it.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "matrix.h"
#include "schedule.h"

namespace landmark {

// Both mirror `ops/landmark/native.py`.
struct Clustering {
    Index tokens, width, count, threads;
    Precision products;
    Rows x, directions, sums;
    const float* offsets;
    Index* members;
};

struct Attention {
    Index queries, keys, width, value_width, groups, exact, clusters, threads;
    Precision products;
    Rows q, k, v, centres, y;
    const Index *group_of, *cluster_of;
};

constexpr Index TILE = 64;            // queries in one product
constexpr Index PITCH = TILE + LINE;  // rows a power of two apart would crowd a few of the cache's sets
constexpr Index BLOCK = 96;           // keys in one step: their scores stay in the first-level cache
constexpr Index BAND = 2 * LANES;     // groups whose landmarks are made together

INLINE Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }

INLINE void copy_row(float* to, const float* from, Index count) { std::memcpy(to, from, count * sizeof(float)); }

// A head's rows are short and far apart, so the processor's own prefetcher finds them too late.
INLINE void prefetch_row(const float* row, Index count) {
    for (Index c = 0; c < count; c += LINE) __builtin_prefetch(row + c);
}

// Column i becomes row(i). The last row fills the columns from `count` to `lanes`.
template <class Row>
INLINE void load_columns(Rows to, Index width, Index count, Index lanes, const Row& row) {
    for (Index i = 0; i < count; ++i) prefetch_row(row(i), width);
    for (Index i = 0; i < lanes; ++i) {
        const float* from = row(std::min(i, count - 1));
        for (Index c = 0; c < width; ++c) to[c][i] = from[c];
    }
}

// Gives each token to the row with the largest x · direction + offset, and adds [x, 1] to that row of `sums`.
inline void assign(const Clustering& p) {
    Arena arena;
    const Index each = (p.width + BLOCK) * PITCH;
    float* memory = nullptr;
    arena.build([&] { memory = arena.take(p.threads * each); });
#pragma omp parallel for schedule(static) num_threads(p.threads)
    for (Index start = 0; start < p.tokens; start += TILE) {
        const Rows columns{memory + omp_get_thread_num() * each, PITCH}, scores{columns[p.width], PITCH};
        const Index tokens = std::min(TILE, p.tokens - start);
        load_columns(columns, p.width, tokens, TILE, [&](Index i) { return p.x[start + i]; });
        Vec largest[TILE / LANES];
        IntVec best[TILE / LANES] = {};
        for (Vec& x : largest) x = splat(-INFINITY);
        for (Index first = 0; first < p.count; first += BLOCK) {
            const Index count = std::min(BLOCK, p.count - first);
            multiply<PLAIN>(scores, p.directions.from_row(first), columns, count, TILE, p.width, OVERWRITE,
                            p.products);
            for (Index m = 0; m < count; ++m)
                UNROLL for (Index i = 0; i < TILE / LANES; ++i) {
                    const Vec score = load(scores[m] + i * LANES) + p.offsets[first + m];
                    best[i] = score > largest[i] ? int32_t(first + m) : best[i];
                    largest[i] = larger(score, largest[i]);
                }
        }
        for (Index i = 0; i < tokens; ++i) p.members[start + i] = best[i / LANES][i % LANES];
    }
    for (Index token = 0; token < p.tokens; ++token) {
        prefetch_row(p.x[std::min(token + 12, p.tokens - 1)], p.width);
        float* sum = p.sums[p.members[token]];
        Index c = 0;
        for (; c + LANES <= p.width; c += LANES) add_to(sum + c, load(p.x[token] + c));
        for (; c < p.width; ++c) sum[c] += p.x[token][c];
        sum[p.width] += 1;
    }
}

// The tokens of label l are order[start[l]] up to order[start[l + 1]].
struct ByLabel {
    std::vector<Index> start, order;

    ByLabel(const Index* labels, Index tokens, Index count) : start(count + 2), order(tokens) {
        for (Index i = 0; i < tokens; ++i) ++start[labels[i] + 2];
        std::partial_sum(start.begin(), start.end(), start.begin());
        for (Index i = 0; i < tokens; ++i) order[start[labels[i] + 1]++] = i;
    }
    Index size(Index label) const { return start[label + 1] - start[label]; }
};

class Attend {
    struct Candidate {
        float score;
        int32_t key;
    };
    // What a band of groups attends to. A group has `keys` places in `chosen`, and a row for each landmark.
    struct Band {
        Candidate* chosen;
        Rows landmarks, bias;
    };
    struct Scratch {
        Rows key_scores, maxima, exact_rows, columns, scores, y_columns;
    };

    const Attention& p;
    const Index row_width = round_up(p.width + p.value_width, 16), pitch = row_width + LINE;
    const Index buckets = std::min(4 * p.exact, p.keys);
    const ByLabel groups{p.group_of, p.queries, p.groups}, clusters{p.cluster_of, p.keys, p.clusters};
    std::vector<Index> used;  // the groups that have queries
    std::vector<Band> bands;
    std::vector<Scratch> scratch{size_t(p.threads)};
    Rows pairs;  // [k, v] for each key, cluster after cluster

public:
    explicit Attend(const Attention& p) : p(p) {
        for (Index group = 0; group < p.groups; ++group)
            if (groups.size(group)) used.push_back(group);
        bands.resize(std::min(p.threads, divide_up(used.size(), BAND)));
    }

    // In waves of one band for each thread, so that memory does not grow with the number of groups.
    void run() {
        thread_local Arena arena;  // faulting in fresh memory for each head would take a tenth of the call
        arena.build([&] { place(arena); });
        const Index count = used.size(), wave = bands.size() * BAND;
#pragma omp parallel num_threads(p.threads)
        {
            const FlushDenormals flush;
            const Scratch& s = scratch[omp_get_thread_num()];
#pragma omp for schedule(static)
            for (Index key = 0; key < p.keys; ++key) copy_pair(key);
            for (Index first = 0; first < count; first += wave) {
                const Index size = std::min(wave, count - first);
#pragma omp for schedule(static)
                for (Index i = 0; i < size; i += BAND) {
                    const Band& band = bands[i / BAND];
                    const Rows key_scores = scratch[i / BAND].key_scores;
                    const auto centre = [&](Index lane) { return p.centres[used[first + i + lane]]; };
                    load_columns(s.columns, p.width, std::min(BAND, size - i), BAND, centre);
                    multiply<PLAIN>(key_scores, pairs, s.columns, p.keys, BAND, p.width, OVERWRITE,
                                    p.products);
                    choose_exact_keys(band, key_scores, s.maxima);
                    for (Index cluster = 0; cluster < p.clusters; ++cluster) tilt(band, key_scores, cluster);
                }
#pragma omp for schedule(dynamic)
                for (Index i = 0; i < size; ++i) attend_group(used[first + i], bands[i / BAND], i % BAND, s);
            }
        }
    }

private:
    void place(Arena& arena) {
        const auto rows = [&](Index count, Index stride) { return Rows{arena.take(count * stride), stride}; };
        pairs = rows(p.keys, pitch);
        for (Band& band : bands) {
            band.chosen = reinterpret_cast<Candidate*>(arena.take(2 * BAND * p.keys));
            band.landmarks = rows(BAND * p.clusters, pitch), band.bias = rows(BAND, p.clusters);
        }
        for (size_t thread = 0; thread < scratch.size(); ++thread)
            scratch[thread] = {rows(thread < bands.size() ? p.keys : 0, BAND),
                               rows(buckets, BAND),
                               rows(p.exact, pitch),
                               rows(p.width, PITCH),
                               rows(BLOCK, PITCH),
                               rows(p.value_width, PITCH)};
    }

    void copy_pair(Index key) const {
        const Index token = clusters.order[key], ahead = clusters.order[std::min(key + 8, p.keys - 1)];
        prefetch_row(p.k[ahead], p.width), prefetch_row(p.v[ahead], p.value_width);
        copy_row(pairs[key], p.k[token], p.width), copy_row(pairs[key] + p.width, p.v[token], p.value_width);
        std::fill(pairs[key] + p.width + p.value_width, pairs[key] + row_width, 0.f);
    }

    // A score that at least `exact` of the buckets' maxima reach, found by bisection. Few more keys reach it.
    Vec threshold(Rows maxima) const {
        Vec low = splat(FLT_MAX), high = splat(-FLT_MAX);
        for (Index i = 0; i < buckets; ++i)
            low = -larger(-load(maxima[i]), -low), high = larger(load(maxima[i]), high);
        for (int step = 0; step < 10; ++step) {
            const Vec middle = low / 2 + high / 2;
            IntVec reach{};
            for (Index i = 0; i < buckets; ++i) reach -= load(maxima[i]) >= middle;
            low = reach >= int32_t(p.exact) ? middle : low, high = reach >= int32_t(p.exact) ? high : middle;
        }
        return low;
    }

    // Each group's highest keys go to the front of its `chosen`, and their scores become −∞.
    void choose_exact_keys(const Band& band, Rows scores, Rows maxima) const {
        copy_row(maxima.data, scores.data, buckets * BAND);
        for (Index first = buckets; first < p.keys; first += buckets)
            for (Index i = 0; i < std::min(buckets, p.keys - first) * BAND; i += LANES)
                store(maxima.data + i, larger(load(scores[first] + i), load(maxima.data + i)));
        const Vec least[] = {threshold(maxima), threshold(maxima.from_column(LANES))};
        Index found[BAND] = {};
        for (Index key = 0; key < p.keys; ++key) {
            // A NaN is not below the threshold, so every group finds enough.
            const uint32_t below = lane_bits(load(scores[key]) < least[0]) |
                                   lane_bits(load(scores[key] + LANES) < least[1]) << LANES;
            for (uint32_t left = ~below & UINT32_MAX >> (32 - BAND); left; left &= left - 1) {
                const int lane = __builtin_ctz(left);
                const float score = scores[key][lane];
                band.chosen[lane * p.keys + found[lane]++] = {std::isnan(score) ? INFINITY : score, int32_t(key)};
            }
        }
        for (Index lane = 0; lane < BAND; ++lane) {
            Candidate* chosen = band.chosen + lane * p.keys;
            const auto is_higher = [](Candidate a, Candidate b) { return a.score > b.score; };
            std::nth_element(chosen, chosen + p.exact, chosen + found[lane], is_higher);
            for (Index i = 0; i < p.exact; ++i) scores[chosen[i].key][lane] = -INFINITY;
        }
    }

    // One cluster's landmark for each group. Its bias, logsumexp(s) − c · μ, is the entropy of the weights.
    void tilt(const Band& band, Rows key_scores, Index cluster) const {
        const Index first = clusters.start[cluster], size = clusters.size(cluster);
        const Rows weights = key_scores.from_row(first);
        for (Index i = 0; i < BAND; i += LANES) {
            Vec top = splat(-FLT_MAX), total{}, moment{};
            for (Index key = 0; key < size; ++key) top = larger(top, load(weights[key] + i));
            for (Index key = 0; key < size; ++key) {
                const Vec gap = larger(splat(-100), load(weights[key] + i) - top), weight = exp_nonpositive(gap);
                store(weights[key] + i, weight), total += weight, moment += weight * gap;
            }
            const Vec share = 1 / larger(splat(1), total);  // the total is 0 if every key is exact, else 1 or more
            for (Index key = 0; key < size; ++key) store(weights[key] + i, load(weights[key] + i) * share);
            for (Index lane = 0; lane < LANES; ++lane)
                band.bias[i + lane][cluster] = std::log(total[lane]) - moment[lane] * share[lane];
        }
        const Rows landmarks{band.landmarks[cluster], p.clusters * pitch};
        for (Index key = 0; key == 0 || key < size; key += BLOCK / 2)
            multiply<TRANSPOSED>(landmarks, weights.from_row(key), pairs.from_row(first + key), BAND,
                                 row_width, std::min(BLOCK / 2, size - key), key ? ACCUMULATE : OVERWRITE,
                                 p.products);
    }

    void attend_group(Index group, const Band& band, Index lane, const Scratch& s) const {
        const Candidate* chosen = band.chosen + lane * p.keys;
        for (Index i = 0; i < p.exact; ++i) {
            prefetch_row(pairs[chosen[std::min(i + 4, p.exact - 1)].key], row_width);
            copy_row(s.exact_rows[i], pairs[chosen[i].key], row_width);
        }
        for (Index done = 0; done < groups.size(group); done += TILE) {
            const Index* tokens = &groups.order[groups.start[group] + done];
            const Index count = std::min(TILE, groups.size(group) - done), lanes = round_up(count, LANES);
            load_columns(s.columns, p.width, count, lanes, [&](Index i) { return p.q[tokens[i]]; });
            fill_zero(s.y_columns.data, p.value_width * PITCH);
            float largest[TILE], total[TILE] = {};
            std::fill_n(largest, TILE, -FLT_MAX);
            add_keys(s, s.exact_rows, nullptr, p.exact, lanes, largest, total);
            add_keys(s, band.landmarks.from_row(lane * p.clusters), band.bias[lane], p.clusters, lanes, largest, total);
            for (Index i = 0; i < count; ++i) {
                float* y = p.y[tokens[i]];
                const float share = 1 / total[i];
                for (Index c = 0; c < p.value_width; ++c) y[c] = share * s.y_columns[c][i];
            }
        }
    }

    // The softmax runs block by block, and rescales what it has whenever the largest logit grows.
    void add_keys(const Scratch& s, Rows rows, const float* bias, Index keys, Index lanes, float* largest,
                  float* total) const {
        for (Index first = 0; first < keys; first += BLOCK) {
            const Index count = std::min(BLOCK, keys - first);
            const Rows block = rows.from_row(first);
            multiply<PLAIN>(s.scores, block, s.columns, count, lanes, p.width, OVERWRITE, p.products);
            for (Index i = 0; i < lanes; i += LANES) {
                if (bias)
                    for (Index key = 0; key < count; ++key) add_to(s.scores[key] + i, splat(bias[first + key]));
                Vec top = load(largest + i);
                for (Index key = 0; key < count; ++key) top = larger(top, load(s.scores[key] + i));
                const Vec shrink = exp_nonpositive(load(largest + i) - top);
                Vec sum = load(total + i) * shrink;
                for (Index key = 0; key < count; ++key) {
                    const Vec weight = exp_nonpositive(load(s.scores[key] + i) - top);
                    store(s.scores[key] + i, weight), sum += weight;
                }
                store(largest + i, top), store(total + i, sum);
                for (Index c = 0; c < p.value_width; ++c) store(s.y_columns[c] + i, load(s.y_columns[c] + i) * shrink);
            }
            multiply<TRANSPOSED>(s.y_columns, block.from_column(p.width), s.scores, p.value_width, lanes,
                                 count, ACCUMULATE, p.products);
        }
    }
};

}  // namespace landmark
