// The forward pass: three sweeps over the tokens, for z, for the d × d summaries and for the output.
//
// fp32 has the range for KᵀV and KᵀQ̃ as they stand, so the stochastic factors' division by z is not needed.
#pragma once

#include "pass.h"

template <class Width, class Element>
struct Forward : Pass<Width, Element> {
    using Base = Pass<Width, Element>;
    using typename Base::Image;
    using Base::Base, Base::p, Base::width, Base::schedule, Base::parameters, Base::scratch;
    float *partial_z, *partial_summaries;  // per slot and chunk: (h, padded) and (h, 2, padded, padded)

    void run() {
        const Index parts = schedule.slots * schedule.chunks * p.heads, heads = p.readouts() ? p.heads : 0;
        lasting_arena.build([&] {
            this->place(lasting_arena);
            partial_z = lasting_arena.take(parts * width.padded);
            partial_summaries = lasting_arena.take(parts * 2 * width.padded * width.padded);
        });
        this->read_parameters();
        schedule.run(Step{schedule.chunks, [&](const Job& job) { sum_keys(job); }},
                     Step{p.heads, [&](const Job& job) { total_keys(job); }},
                     Step{schedule.chunks, [&](const Job& job) { summarise(job); }},
                     Step{heads, [&](const Job& job) { walk(job); }},
                     Step{schedule.chunks, [&](const Job& job) { read_out(job); }});
    }

    Index partial(Index slot, Index chunk, Index head) const {
        return (slot * schedule.chunks + chunk) * p.heads + head;
    }

    void sum_keys(const Job& job) const {
        float* total = partial_z + partial(job.slot, job.part, 0) * width.padded;
        fill_zero(total, p.heads * width.padded);
        const auto tokens = this->tokens(job);
        this->for_tiles(job, STRIPS, nullptr, [&](const Tile& tile) {
            tokens.template measure<KEY>(tile, scratch[job.thread].all_heads, total);
        });
    }

    void total_keys(const Job& job) const {
        const float* first = partial_z + partial(job.slot, 0, job.part) * width.padded;
        sum_parts(p.z(job.image, job.part), first, width.padded, schedule.chunks, p.heads * width.padded);
    }

    void summarise(const Job& job) const {
        const Index padded = width.padded, square = padded * padded;
        const Scratch& s = scratch[job.thread];
        const auto tokens = this->tokens(job);
        Mode mode = OVERWRITE;
        this->for_tiles(job, STRIPS, nullptr, [&](const Tile& tile) {
            if (p.weights.scale) tokens.template measure<QUERY>(tile, s.all_heads, nullptr);
            for (Index head = 0; p.readouts() && head < p.heads; ++head) {
                float* sums = partial_summaries + partial(job.slot, job.part, head) * 2 * square;
                const Rows k = s.qk, other = s.qk.from_column(padded);
                tokens.template read<KEY>(k, tile, head);
                tokens.template read<VALUE>(other, tile, head);
                multiply<TRANSPOSED>({sums, padded}, k, other, padded, padded, tile.count, mode, p.products);
                if (!p.has_core()) continue;
                tokens.template read<QUERY>(other, tile, head);
                this->normalisers(s.reciprocal, other, p.z(job.image, head), tile.count);
                scale_rows(width, other, other, s.reciprocal, tile.count);
                multiply<TRANSPOSED>({sums + square, padded}, k, other, padded, padded, tile.count, mode,
                                     p.products);
            }
            mode = ACCUMULATE;
        });
    }

    void walk(const Job& job) const {
        const Index padded = width.padded, square = padded * padded, head = job.part,
                    stride = p.heads * 2 * square;
        const float* first = partial_summaries + partial(job.slot, 0, head) * 2 * square;
        sum_parts(p.summary(job.image, head, 1), first, square, schedule.chunks, stride);
        if (!p.has_core()) return;
        const Rows core{p.core(job.image, head), padded};
        sum_parts(core.data, first + square, square, schedule.chunks, stride);
        for (Index hop = 2; hop < p.hops; ++hop) {
            const Rows next{p.summary(job.image, head, hop), padded},
                last{p.summary(job.image, head, hop - 1), padded};
            multiply<PLAIN>(next, core, last, padded, padded, padded, OVERWRITE, FP32);
        }
    }

    void read_out(const Job& job) const {
        const auto tokens = this->tokens(job);
        this->for_tiles(job, RECTANGLES, p.y, [&](const Tile& tile) {
            for (Index head = 0; head < p.heads; ++head)
                read_out_head(tokens, tile, head, scratch[job.thread]);
        });
    }

    void read_out_head(const Image& tokens, const Tile& tile, Index head, const Scratch& s) const {
        const Index padded = width.padded;
        const Rows out = s.hidden;  // free once the gate has run
        this->read_tile(tokens, tile, head, s);
        if (p.hops) this->hop_weights(tokens.image, tile, head, s);

        const float share = p.global_share();
        const float* bias = parameters.conv_bias + head * padded;
        for (Index i = 0; i < tile.count; ++i) {
            const float own = p.hops ? share * s.beta[i] : 0, *v = s.halo_b + tile.halo_offset[i];
            EACH_CHANNEL(c)
                store(out[i] + c, tile.on_grid ? own * load(v + c) + load(bias + c) : own * load(v + c));
        }
        if (p.readouts()) {
            this->normalisers(s.reciprocal, s.qk, p.z(tokens.image, head), tile.count);
            this->weigh_queries(tile, s);
            const Rows summaries{p.summary(tokens.image, head, 1), padded};
            multiply<PLAIN>(out, s.scaled, summaries, tile.count, padded, p.readouts() * padded, ACCUMULATE,
                            p.products);
        }
        if (tile.window) {
            local_weights(width, p, tile, s.local, s.qk, s.halo_a, p.local_share());
            add_weighted_neighbours(width, tile, out, s.halo_b, s.local);
        }
        if (tile.conv_size) {
            const float* filter = parameters.conv + head * p.conv_size * p.conv_size * padded;
            add_convolution(width, tile, out, s.halo_b, filter, PLAIN);
        }
        for (Index i = 0; i < tile.count; ++i) {
            Element* to = tokens.at(p.y, tokens.first + tile.token[i]) + head * width.real;
            EACH_CHANNEL(c) store_first(to + c, load(out[i] + c), width.real - c);
        }
    }
};
