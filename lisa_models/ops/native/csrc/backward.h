// The backward pass. It recomputes from qkv, in three sweeps:
//   1. each token as a reader: through the read-outs, the gate and its own neighbourhood;
//   2. each token as a source: through the summaries, and from the neighbours that read it;
//   3. through z and the feature map.
// Sweep 2 gathers what sweep 1 could only have scattered, so no two threads write one token.
#pragma once

#include "pass.h"

struct GradientScratch {
    Rows grad_y, projected, grad_hidden;
    float *grad_planes, *along_z;
    Parameters grads;

    void place(const Problem& p, Arena& arena) {
        grad_y = Scratch::tile_rows(p, arena, 1), grad_hidden = Scratch::tile_rows(p, arena, 1);
        projected = Scratch::tile_rows(p, arena, std::max<Index>(p.readouts(), 1));
        grad_planes = arena.take(std::max(p.hops, p.window * p.window) * TILE), along_z = arena.take(TILE);
        grads.place(p, arena);
    }
};

template <class Width, class Element>
struct Backward : Pass<Width, Element> {
    using Base = Pass<Width, Element>;
    using typename Base::Image;
    using Base::Base, Base::p, Base::width, Base::schedule, Base::parameters, Base::scratch;
    const Index taps = p.window * p.window, square = width.padded * width.padded;
    std::vector<GradientScratch> gradient_scratch = std::vector<GradientScratch>(schedule.threads);
    float *partial_grad_z, *partial_grad_summaries, *matrices, *sent;

    void run() {
        const Index slot_heads = schedule.slots * p.heads, heads = p.readouts() ? p.heads : 0;
        lasting_arena.build([&] {
            this->place(lasting_arena);
            for (GradientScratch& own : gradient_scratch) own.place(p, lasting_arena);
            partial_grad_z = lasting_arena.take(slot_heads * schedule.chunks * width.padded);
            partial_grad_summaries = lasting_arena.take(slot_heads * schedule.chunks * p.readouts() * square);
            matrices = lasting_arena.take(slot_heads * (p.readouts() + 4) * square);
        });
        Arena per_token;
        per_token.build([&] { sent = per_token.take(slot_heads * (2 * taps + 1) * p.tokens()); });
        this->read_parameters();
        for (GradientScratch& own : gradient_scratch) own.grads.clear();
        schedule.run(Step{heads, [&](const Job& job) { transpose_summaries(job); }},
                     Step{schedule.chunks, [&](const Job& job) { as_readers(job); }},
                     Step{heads, [&](const Job& job) { walk_back(job); }},
                     Step{schedule.chunks, [&](const Job& job) { as_sources(job); }},
                     Step{schedule.chunks, [&](const Job& job) { through_features(job); }});
        const Parameters& total = gradient_scratch[0].grads;
        for (Index thread = 1; thread < schedule.threads; ++thread)
            for (Index i = 0; i < total.size; i += LANES)
                add_to(total.inverse_scale + i, load(gradient_scratch[thread].grads.inverse_scale + i));
        total.write_gradients(p, parameters);
    }

    Index partial(Index slot, Index chunk, Index head) const {
        return (slot * schedule.chunks + chunk) * p.heads + head;
    }
    float* grad_z(const Job& job, Index head) const {
        return partial_grad_z + partial(job.slot, job.part, head) * width.padded;
    }
    float* grad_summaries(Index slot, Index chunk, Index head) const {
        return partial_grad_summaries + partial(slot, chunk, head) * p.readouts() * square;
    }

    // Per head: [dZ₁ | dA] side by side, then dZ₁ᵀ above dAᵀ, then [Z₁ᵀ | Z₂ᵀ | …]. A is the core KᵀQ̃.
    float* head_matrices(Index slot, Index head) const {
        return matrices + (slot * p.heads + head) * (p.readouts() + 4) * square;
    }
    Rows side_by_side(Index slot, Index head) const { return {head_matrices(slot, head), 2 * width.padded}; }
    Rows stacked(Index slot, Index head) const {
        return {head_matrices(slot, head) + 2 * square, width.padded};
    }
    Rows transposed(Index slot, Index head) const {
        return {head_matrices(slot, head) + 4 * square, p.readouts() * width.padded};
    }

    // What sweep 1 leaves for sweep 2, one float per token: the local weights, their logits' gradients, (1 −
    // α) β₀.
    float* sent_plane(Index slot, Index head, Index plane) const {
        return sent + ((slot * p.heads + head) * (2 * taps + 1) + plane) * p.tokens();
    }

    void send(const Job& job, const Tile& tile, Index head, Index plane, const float* values,
              float factor) const {
        float* to = sent_plane(job.slot, head, plane);
        for (Index i = 0; i < tile.count; i += tile.columns)
            for (Index j = 0; j < tile.columns; ++j) to[tile.token[i] + j] = values[i + j] * factor;
    }

    // planes[tap][i] = what the neighbour at `tap` sent towards token i, which is its opposite tap.
    void receive(const Job& job, const Tile& tile, Index head, Index first_plane, float* planes) const {
        fill_zero(planes, tile.taps() * TILE);
        for_taps(width, tile, tile.window, [&](Index tap, Index, Index dy, Index dx) {
            const float* from = sent_plane(job.slot, head, first_plane + tile.taps() - 1 - tap);
            const Index begin = std::max<Index>(0, -dx - tile.left);
            const Index end = tile.on_grid ? std::min(tile.columns, p.width - dx - tile.left) : tile.columns;
            for (Index r = 0; r < tile.rows && begin < end; ++r) {
                if (tile.top + r + dy < 0 || tile.top + r + dy >= p.height) continue;
                const Index i = r * tile.columns + begin;
                std::memcpy(planes + tap * TILE + i, from + tile.token[i] + dy * p.width + dx,
                            (end - begin) * sizeof(float));
            }
        });
    }

    template <Mode MODE>
    void write_gradient(const Image& tokens, Part part, const Tile& tile, Index head,
                        Rows rows) const {
        for (Index i = 0; i < tile.count; ++i) {
            Element* to = tokens.gradient(part, tile.token[i]) + head * width.real;
            EACH_CHANNEL(c) {
                const Vec x = load(rows[i] + c);
                store_first(to + c, MODE == ACCUMULATE ? x + load_first(to + c, width.real - c) : x,
                            width.real - c);
            }
        }
    }

    void transpose_summaries(const Job& job) const {
        for (Index hop = 1; hop < p.hops; ++hop) {
            const Rows to = transposed(job.slot, job.part).from_column((hop - 1) * width.padded);
            transpose(to, {p.summary(job.image, job.part, hop), width.padded}, width.padded);
        }
    }

    void as_readers(const Job& job) const {
        fill_zero(grad_z(job, 0), p.heads * width.padded);
        fill_zero(grad_summaries(job.slot, job.part, 0), p.heads * p.readouts() * square);
        const Scratch& s = scratch[job.thread];
        const GradientScratch& g = gradient_scratch[job.thread];
        const auto tokens = this->tokens(job);
        this->for_tiles(job, RECTANGLES, p.grad_y, [&](const Tile& tile) {
            for (Index head = 0; head < p.heads; ++head) {
                this->read_tile(tokens, tile, head, s);
                tokens.template read<OUTPUT_GRADIENT>(g.grad_y, tile, head);
                fill_zero(s.out.data, tile.count * s.out.stride);  // [dq | dk]
                if (p.hops) through_readouts(job, tile, head, s, g);
                if (tile.window) through_neighbourhood(job, tile, head, s, g);
                if (tile.conv_size) {
                    float* filter = g.grads.conv + head * p.conv_size * p.conv_size * width.padded;
                    add_filter_gradient(width, tile, filter, g.grad_y, s.halo_b);
                    add_weighted_sum(width, g.grads.conv_bias + head * width.padded, g.grad_y, nullptr,
                                     tile.count);
                }
                write_gradient<OVERWRITE>(tokens, QUERY, tile, head, s.out);
                write_gradient<OVERWRITE>(tokens, KEY, tile, head, s.out.from_column(width.padded));
            }
        });
    }

    void through_readouts(const Job& job, const Tile& tile, Index head, const Scratch& s,
                          const GradientScratch& g) const {
        const Index padded = width.padded, count = tile.count, span = p.readouts() * padded;
        const float share = p.global_share();
        float* overlaps = g.grad_planes;  // dy · Sᵗv, for each hop
        this->hop_weights(job.image, tile, head, s);
        send(job, tile, head, 2 * taps, s.beta, share);
        dot_neighbours(width, tile, 1, overlaps, g.grad_y, s.halo_b);
        if (p.readouts()) {
            float* z = p.z(job.image, head);
            this->normalisers(s.reciprocal, s.qk, z, count);
            this->weigh_queries(tile, s);
            const Rows sums{grad_summaries(job.slot, job.part, head), padded};
            multiply<TRANSPOSED>(sums, s.scaled, g.grad_y, span, padded, count, ACCUMULATE, p.products);
            multiply<PLAIN>(g.projected, g.grad_y, transposed(job.slot, head), count, span, padded, OVERWRITE,
                            p.products);
            fill_zero(g.along_z, TILE);
            for (Index hop = 1; hop < p.hops; ++hop) {
                const Rows projected = g.projected.from_column((hop - 1) * padded);
                float* overlap = overlaps + hop * TILE;
                dot_rows(width, overlap, count, s.qk, projected);
                for (Index i = 0; i < count; i += LANES) {
                    const Vec reciprocal = load(s.reciprocal + i),
                              factor = share * load(s.beta + hop * TILE + i) * reciprocal;
                    store(overlap + i, load(overlap + i) * reciprocal);
                    store(s.factor + i, factor);
                    add_to(g.along_z + i, -factor * load(overlap + i));
                }
                add_scaled_rows(s.out, projected, s.factor, count);
            }
            through_normaliser(s.out, grad_z(job, head), s.qk, z, g.along_z, count);
        }
        if (p.weights.fc1_weight) {
            *g.grads.alpha -= softmax_gradient(overlaps, s.beta, p.hops, count, share);
            return through_gate(overlaps, count, s, g);
        }
        float mixed = 0;
        for (Index i = 0; i < count; ++i) {
            for (Index hop = 0; hop < p.hops; ++hop) {
                mixed += s.beta[hop * TILE + i] * overlaps[hop * TILE + i];
                p.grads.hop_weights[this->hop_weight_index(job.image, head, tile.token[i]) + hop] =
                    share * overlaps[hop * TILE + i];
            }
        }
        *g.grads.alpha -= mixed;
    }

    void add_scaled_rows(Rows out, Rows rows, const float* plane, Index count) const {
        for (Index i = 0; i < count; ++i)
            EACH_CHANNEL(c) add_to(out[i] + c, load(rows[i] + c) * plane[i]);
    }

    // `grad_product` is the gradient of q · z.
    void through_normaliser(Rows grad_q, float* grad_z, Rows q, float* z, const float* grad_product,
                            Index count) const {
        add_scaled_rows(grad_q, {z, 0}, grad_product, count);
        add_weighted_sum(width, grad_z, q, grad_product, count);
    }

    // Turns the gradients of softmax `weights` into `factor` times those of their logits. Returns Σ weight ×
    // gradient.
    static float softmax_gradient(float* planes, const float* weights, Index plane_count, Index count,
                                  float factor) {
        float total = 0;
        for (Index i = 0; i < count; i += LANES) {
            Vec mean{};
            for (Index at = i; at < plane_count * TILE; at += TILE)
                mean += load(weights + at) * load(planes + at);
            for (Index at = i; at < plane_count * TILE; at += TILE)
                store(planes + at, factor * load(weights + at) * (load(planes + at) - mean));
            for (Index lane = 0; lane < std::min<Index>(LANES, count - i); ++lane) total += mean[lane];
        }
        return total;
    }

    void through_gate(const float* grad_logits, Index count, const Scratch& s,
                      const GradientScratch& g) const {
        const Index padded = width.padded, hops = p.hops;
        for (Index hop = 0; hop < hops; ++hop) {
            const float* plane = grad_logits + hop * TILE;
            add_weighted_sum(width, g.grads.fc2 + hop * padded, s.hidden, plane, count);
            g.grads.fc2_bias[hop] += std::accumulate(plane, plane + count, 0.f);
        }
        const Rows logits{const_cast<float*>(grad_logits), TILE};
        multiply<TRANSPOSED>(g.grad_hidden, logits, {parameters.fc2, padded}, count, padded, hops, OVERWRITE,
                             FP32);
        for (Index i = 0; i < count; ++i)
            EACH_CHANNEL(c)
                store(g.grad_hidden[i] + c, load(s.hidden[i] + c) <= 0 ? Vec{} : load(g.grad_hidden[i] + c));
        add_weighted_sum(width, g.grads.fc1_bias, g.grad_hidden, nullptr, count);
        multiply<TRANSPOSED>({g.grads.fc1, 2 * padded}, g.grad_hidden, s.qk, padded, 2 * padded, count,
                             ACCUMULATE, p.products);
        multiply<PLAIN>(s.out, g.grad_hidden, {parameters.fc1, 2 * padded}, count, 2 * padded, padded,
                        ACCUMULATE, p.products);
    }

    void through_neighbourhood(const Job& job, const Tile& tile, Index head, const Scratch& s,
                               const GradientScratch& g) const {
        const float share = p.local_share();
        local_weights(width, p, tile, s.local, s.qk, s.halo_a, 1);
        dot_neighbours(width, tile, tile.window, g.grad_planes, g.grad_y, s.halo_b);
        *g.grads.alpha += softmax_gradient(g.grad_planes, s.local, tile.taps(), tile.count,
                                           share / std::sqrt(float(width.real)));
        add_weighted_neighbours(width, tile, s.out, s.halo_a, g.grad_planes);
        for (Index tap = 0; tap < tile.taps(); ++tap) {
            send(job, tile, head, tap, s.local + tap * TILE, share);
            send(job, tile, head, taps + tap, g.grad_planes + tap * TILE, 1);
        }
    }

    // Back through Zₜ = A Zₜ₋₁.
    void walk_back(const Job& job) const {
        const Index padded = width.padded, head = job.part, size = p.readouts() * square;
        float* total = grad_summaries(job.slot, 0, head);
        sum_parts(total, total, size, schedule.chunks, p.heads * size);
        const auto grad_summary = [&](Index hop) { return Rows{total + (hop - 1) * square, padded}; };
        const Rows wide = side_by_side(job.slot, head), tall = stacked(job.slot, head),
                   grad_core = wide.from_column(padded);
        for (Index hop = p.hops - 1; hop > 1; --hop) {
            const Rows last = transposed(job.slot, head).from_column((hop - 2) * padded),
                       core{p.core(job.image, head), padded};
            multiply<PLAIN>(grad_core, grad_summary(hop), last, padded, padded, padded,
                            hop == p.hops - 1 ? OVERWRITE : ACCUMULATE, FP32);
            multiply<TRANSPOSED>(grad_summary(hop - 1), core, grad_summary(hop), padded, padded, padded,
                                 ACCUMULATE, FP32);
        }
        for (Index row = 0; row < padded; ++row)
            EACH_CHANNEL(c) store(wide[row] + c, load(grad_summary(1)[row] + c));
        transpose(tall, wide, padded);
        if (p.has_core()) transpose({tall[padded], padded}, grad_core, padded);
    }

    void as_sources(const Job& job) const {
        const auto tokens = this->tokens(job);
        this->for_tiles(job, RECTANGLES, p.grad_y, [&](const Tile& tile) {
            for (Index head = 0; head < p.heads; ++head)
                source_gradients(job, tokens, tile, head, scratch[job.thread], gradient_scratch[job.thread]);
        });
    }

    void source_gradients(const Job& job, const Image& tokens, const Tile& tile, Index head,
                          const Scratch& s, const GradientScratch& g) const {
        const Index padded = width.padded, count = tile.count, span = (1 + p.has_core()) * padded;
        const Rows grad_v = s.out, grad_q = s.out.from_column(padded), grad_k = g.grad_hidden;
        float *q_halo = s.halo_a, *grad_halo = s.halo_b;
        tokens.template read_halo<QUERY>(q_halo, tile, head, tile.window);
        tokens.template read_halo<OUTPUT_GRADIENT>(grad_halo, tile, head,
                                                   std::max(tile.window, tile.conv_size));
        if (p.readouts()) {
            const Rows k = s.hidden, v_and_q = s.scaled, q = s.qk;
            float* z = p.z(job.image, head);
            tokens.template read<KEY>(k, tile, head);
            tokens.template read<VALUE>(v_and_q, tile, head);
            multiply<PLAIN>(s.out, k, side_by_side(job.slot, head), count, span, padded, OVERWRITE,
                            p.products);  // [dv | dq̃]
            if (p.has_core()) {
                copy_centres(width, tile, q, q_halo);
                this->normalisers(s.reciprocal, q, z, count);
                scale_rows(width, v_and_q.from_column(padded), q, s.reciprocal, count);
                scale_rows(width, grad_q, grad_q, s.reciprocal, count);
                dot_rows(width, g.along_z, count, grad_q, v_and_q.from_column(padded));
                for (Index i = 0; i < count; i += LANES) store(g.along_z + i, -load(g.along_z + i));
                through_normaliser(grad_q, grad_z(job, head), q, z, g.along_z, count);
                write_gradient<ACCUMULATE>(tokens, QUERY, tile, head, grad_q);
            }
            multiply<PLAIN>(grad_k, v_and_q, stacked(job.slot, head), count, padded, span, OVERWRITE,
                            p.products);
        } else {
            fill_zero(grad_v.data, count * grad_v.stride);
            fill_zero(grad_k.data, count * grad_k.stride);
        }
        for (Index i = 0; p.hops && i < count; ++i) {
            const float own = sent_plane(job.slot, head, 2 * taps)[tile.token[i]];
            EACH_CHANNEL(c) add_to(grad_v[i] + c, own * load(grad_halo + tile.halo_offset[i] + c));
        }
        if (tile.window) {
            receive(job, tile, head, 0, s.local);
            add_weighted_neighbours(width, tile, grad_v, grad_halo, s.local);
            receive(job, tile, head, taps, s.local);
            add_weighted_neighbours(width, tile, grad_k, q_halo, s.local);
        }
        if (tile.conv_size) {
            const float* filter = parameters.conv + head * p.conv_size * p.conv_size * padded;
            add_convolution(width, tile, grad_v, grad_halo, filter, TRANSPOSED);
        }
        write_gradient<ACCUMULATE>(tokens, KEY, tile, head, grad_k);
        write_gradient<OVERWRITE>(tokens, VALUE, tile, head, grad_v);
    }

    void through_features(const Job& job) const {
        const Index all_heads = p.heads * width.padded;
        float *total_grad_z = scratch[job.thread].all_heads,
              *grad_scale = gradient_scratch[job.thread].grads.inverse_scale;
        sum_parts(total_grad_z, partial_grad_z + partial(job.slot, 0, 0) * width.padded, all_heads,
                  schedule.chunks, all_heads);
        const auto tokens = this->tokens(job);
        this->for_tiles(job, STRIPS, nullptr, [&](const Tile& tile) {
            tokens.template unmap_gradient<QUERY>(tile, nullptr, grad_scale);
            tokens.template unmap_gradient<KEY>(tile, total_grad_z, grad_scale);
        });
    }
};
