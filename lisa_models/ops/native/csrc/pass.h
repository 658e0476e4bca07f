// What the forward and backward passes share: parameters, scratch memory, and the start of a tile's work.
#pragma once

#include <vector>

#include "features.h"
#include "stencil.h"

// One thread's arrays for one head of one tile.
struct Scratch {
    Rows qk, hidden, scaled, out;  // [q | k], the gate's hidden layer, q times each hop's weight, results
    float *halo_a, *halo_b, *beta, *reciprocal, *factor, *local, *all_heads;

    void place(const Problem& p, const Tiling& tiling, Arena& arena) {
        const auto rows = [&](Index blocks) { return tile_rows(p, arena, blocks); };
        qk = rows(2), hidden = rows(1), scaled = rows(std::max<Index>(p.readouts(), 2)), out = rows(2);
        halo_a = arena.take(tiling.halo_floats()), halo_b = arena.take(tiling.halo_floats());
        beta = arena.take(p.hops * TILE), reciprocal = arena.take(TILE), factor = arena.take(TILE);
        local = arena.take(p.window * p.window * TILE), all_heads = arena.take(LANES * p.heads * p.padded());
    }

    // The spare cache line keeps a column of a power-of-two row from crowding into a few cache sets.
    static Rows tile_rows(const Problem& p, Arena& arena, Index blocks) {
        const Index stride = blocks * p.padded() + 16;
        return {arena.take(TILE * stride), stride};
    }
};

// Kept between calls: fresh pages would cost more than a small image's arithmetic.
inline thread_local Arena lasting_arena;

template <class Width, class Element>
struct Pass {
    using Image = Tokens<Width, Element>;
    const Problem& p;
    const Width width;
    const Tiling tiling{p};
    const Schedule schedule{p, tiling};
    Parameters parameters;
    float* fc1_transposed;
    std::vector<Scratch> scratch = std::vector<Scratch>(schedule.threads);

    Pass(const Problem& problem, Width head_width) : p(problem), width(head_width) {}

    void place(Arena& arena) {
        parameters.place(p, arena);
        fc1_transposed = arena.take(2 * width.padded * width.padded);
        for (Scratch& own : scratch) own.place(p, tiling, arena);
    }

    void read_parameters() const {
        parameters.read(p);
        const Index padded = width.padded;
        for (Index half = 0; p.weights.fc1_weight && half < 2; ++half)
            transpose({fc1_transposed + half * padded * padded, padded},
                      {parameters.fc1 + half * padded, 2 * padded}, padded);
    }

    Image tokens(const Job& job) const { return {p, width, parameters.inverse_scale, job.image}; }

    // The next tile's inputs are fetched early, and so is its share of `other`, which has C numbers a token.
    template <class Visit>
    void for_tiles(const Job& job, Shape shape, void* other, const Visit& visit) const {
        const Image own = tokens(job);
        const auto announce = [&](Index token, Index count) {
            lookahead.add(own.row(QUERY, token), 3 * count * own.channels);
            if (p.weights.key_pos) lookahead.add(own.position(KEY, token), count * own.channels);
            if (other) lookahead.add(own.at(other, own.first + token), count * own.channels);
        };
        tiling.for_tiles(shape, job.part, schedule.chunks, announce, visit);
    }

    // q and k into `qk`, k's halo into `halo_a` and v's into `halo_b`.
    void read_tile(const Image& tokens, const Tile& tile, Index head, const Scratch& s) const {
        tokens.template read<QUERY>(s.qk, tile, head);
        tokens.template read_halo<KEY>(s.halo_a, tile, head, tile.window);
        if (p.weights.fc1_weight) copy_centres(width, tile, s.qk.from_column(width.padded), s.halo_a);
        tokens.template read_halo<VALUE>(s.halo_b, tile, head, std::max(tile.window, tile.conv_size));
    }

    Index hop_weight_index(Index image, Index head, Index token) const {
        return ((image * p.heads + head) * p.tokens() + token) * p.hops;
    }

    // β into `beta`, from the gate (whose hidden layer stays in `hidden`) or from the caller.
    void hop_weights(Index image, const Tile& tile, Index head, const Scratch& s) const {
        if (!p.weights.fc1_weight) {
            for (Index i = 0; i < tile.count; ++i)
                for (Index hop = 0; hop < p.hops; ++hop)
                    s.beta[hop * TILE + i] =
                        p.weights.hop_weights[hop_weight_index(image, head, tile.token[i]) + hop];
            return;
        }
        // Always in fp32: rounding would flip ReLUs, and the gate's gradients would suffer.
        multiply<PLAIN>(s.hidden, s.qk, {fc1_transposed, width.padded}, tile.count, width.padded,
                        2 * width.padded, OVERWRITE, FP32);
        const Rows hidden = s.hidden;
        const float* bias = parameters.fc1_bias;
        for (Index i = 0; i < tile.count; ++i)
            EACH_CHANNEL(c) store(hidden[i] + c, relu(load(hidden[i] + c) + load(bias + c)));
        for (Index hop = 0; hop < p.hops; ++hop) {
            float* logits = s.beta + hop * TILE;
            dot_rows(width, logits, tile.count, s.hidden, Rows{parameters.fc2 + hop * width.padded, 0});
            for (Index i = 0; i < tile.count; i += LANES) add_to(logits + i, splat(parameters.fc2_bias[hop]));
        }
        softmax_planes(s.beta, p.hops, tile.count, 1);
    }

    // reciprocal[i] = 1 / (q · z + ε)
    void normalisers(float* reciprocal, Rows q, float* z, Index count) const {
        dot_rows(width, reciprocal, count, q, Rows{z, 0});
        for (Index i = 0; i < count; i += LANES) store(reciprocal + i, 1 / (load(reciprocal + i) + EPSILON));
    }

    // scaled = [(1 − α) β₁ q̃ | (1 − α) β₂ q̃ | …], so that one product reads out every hop.
    void weigh_queries(const Tile& tile, const Scratch& s) const {
        const float share = p.global_share();
        for (Index hop = 1; hop < p.hops; ++hop) {
            for (Index i = 0; i < tile.count; i += LANES)
                store(s.factor + i, share * load(s.beta + hop * TILE + i) * load(s.reciprocal + i));
            scale_rows(width, s.scaled.from_column((hop - 1) * width.padded), s.qk, s.factor, tile.count);
        }
    }
};
