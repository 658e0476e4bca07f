// The layer's parameters, or their gradients, with each head's channels padded to whole vectors.
#pragma once

#include <cmath>

#include "matrix.h"
#include "schedule.h"

struct Parameters {
    Index size = 0;  // the arrays lie end to end, from `inverse_scale` on
    float *inverse_scale, *fc1, *fc1_bias, *fc2, *fc2_bias, *conv, *conv_bias, *alpha;

    // fc1 is (padded, 2 padded), fc2 is (T, padded) and conv is (h, taps, padded).
    void place(const Problem& p, Arena& arena) {
        const Index padded = p.padded(), all_heads = p.heads * padded;
        const std::pair<float**, Index> arrays[] = {
            {&inverse_scale, all_heads},
            {&fc1, 2 * padded * padded},
            {&fc1_bias, padded},
            {&fc2, p.hops * padded},
            {&fc2_bias, divide_up(p.hops, 16) * 16},
            {&conv, p.conv_size * p.conv_size * all_heads},
            {&conv_bias, all_heads},
            {&alpha, 16},
        };
        size = 0;
        for (auto [array, floats] : arrays) size += floats;
        float* next = arena.take(size);
        for (auto [array, floats] : arrays) *array = next, next = next ? next + floats : nullptr;
    }

    void clear() const { fill_zero(inverse_scale, size); }

    // Calls visit(padded copy, entry of `weights`) for all but the scale. Heads that share a filter repeat
    // it.
    template <class Visit>
    void for_entries(const Problem& p, const Weights& weights, const Visit& visit) const {
        const Index d = p.head_width, padded = p.padded(), taps = p.conv_size * p.conv_size;
        if (weights.fc1_weight) {
            for (Index row = 0; row < 2 * d; ++row)
                for (Index c = 0; c < d; ++c) visit(fc1[row * padded + c], weights.fc1_weight[row * d + c]);
            for (Index c = 0; c < d; ++c) visit(fc1_bias[c], weights.fc1_bias[c]);
            for (Index hop = 0; hop < p.hops; ++hop) {
                for (Index c = 0; c < d; ++c) visit(fc2[hop * padded + c], weights.fc2_weight[hop * d + c]);
                visit(fc2_bias[hop], weights.fc2_bias[hop]);
            }
        }
        for (Index head = 0; weights.conv_weight && head < p.heads; ++head) {
            for (Index c = 0; c < d; ++c) {
                const Index filter = (head * d + c) % p.conv_filters;
                visit(conv_bias[head * padded + c], weights.conv_bias[filter]);
                for (Index tap = 0; tap < taps; ++tap)
                    visit(conv[(head * taps + tap) * padded + c], weights.conv_weight[filter * taps + tap]);
            }
        }
    }

    void read(const Problem& p) const {
        clear();
        for_entries(p, p.weights, [](float& copy, float entry) { copy = entry; });
        for (Index i = 0; p.weights.scale && i < p.channels(); ++i) {
            const float scale = p.weights.scale[i];
            inverse_scale[padded_index(p, i)] = 1 / (scale > 20 ? scale : std::log1p(std::exp(scale)));
        }
    }

    // Adds these gradients to `p.grads`. `values` are the parameters themselves.
    void write_gradients(const Problem& p, const Parameters& values) const {
        for_entries(p, p.grads, [](float copy, float& entry) { entry += copy; });
        if (p.grads.alpha) *p.grads.alpha += *alpha;
        for (Index i = 0; p.grads.scale && i < p.channels(); ++i) {
            const float inverse = values.inverse_scale[padded_index(p, i)];
            const float sigmoid = 1 / (1 + std::exp(-p.weights.scale[i]));
            p.grads.scale[i] -= inverse_scale[padded_index(p, i)] * inverse * inverse * sigmoid;
        }
    }

    static Index padded_index(const Problem& p, Index channel) {
        return channel / p.head_width * p.padded() + channel % p.head_width;
    }
};
