// One call, as Python describes it. Every array is dense, and Python has checked its shape.
#pragma once

#include "matrix.h"

constexpr float EPSILON = 1e-6f;

// Mirrors `operands.Weights`. A null pointer turns a part off.
struct Weights {
    float *key_pos, *key_pos_prefix, *scale, *fc1_weight, *fc1_bias, *fc2_weight, *fc2_bias;
    float *hop_weights, *alpha, *conv_weight, *conv_bias;
};

struct Problem {
    Index batch, heads, head_width, height, width, prefix;
    Index hops, window, conv_size, conv_filters, power, threads, is_bf16;
    Precision products;  // of those over tokens. The walk's own are few, and stay in fp32
    void *qkv, *y;  // these and their gradients are in fp32 or bf16
    float* norms;  // (batch, n, 4): what φ needs from the other heads, for q and then for k
    float* state;  // (batch, h, state_rows, padded): z, then Z_t = (KᵀQ̃)ᵗ⁻¹ KᵀV for t = 1 … T − 1, then KᵀQ̃
    Weights weights;
    void *grad_y, *grad_qkv;
    Weights grads;  // the key table's gradient is that of k, so it is left to the caller

    Index tokens() const { return prefix + height * width; }
    Index channels() const { return heads * head_width; }
    Index output_bytes() const { return batch * tokens() * channels() * (is_bf16 ? 2 : 4); }
    Index padded() const { return (head_width + 15) / 16 * 16; }
    Index readouts() const { return hops > 1 ? hops - 1 : 0; }
    bool has_core() const { return hops > 2; }
    Index state_rows() const { return 1 + (readouts() + has_core()) * padded(); }
    float global_share() const { return weights.alpha ? 1 - *weights.alpha : 1; }
    float local_share() const { return weights.alpha ? *weights.alpha : 1; }

    float* z(Index image, Index head) const {
        return state + (image * heads + head) * state_rows() * padded();
    }
    float* summary(Index image, Index head, Index hop) const {
        return z(image, head) + (1 + (hop - 1) * padded()) * padded();
    }
    float* core(Index image, Index head) const { return summary(image, head, hops); }
};

// A head's width, that width padded with zeros to whole vectors, and the focusing power. Knowing the common
// ones at compile time unrolls the loops.
template <Index WIDTH>
struct FixedWidth {
    static constexpr Index real = WIDTH, padded = WIDTH, power = 3;
    static constexpr int STEP = WIDTH;  // divides `padded`
};

struct AnyWidth {
    Index real, padded, power;
    static constexpr int STEP = 16;
};

#define FOR_CHANNELS(c) for (Index c = 0; c < width.padded; c += LANES)
#define EACH_CHANNEL(c) _Pragma("GCC unroll 8") FOR_CHANNELS(c)
