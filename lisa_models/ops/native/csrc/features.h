// Reading q, k and v in place. φ is never stored: two numbers per token are, and they give it back cheaply.
//
// With t = u / max(u):  φ = tᵖ ‖u‖ / ‖tᵖ‖. `norms` holds 1 / max(u) and ‖u‖ / ‖tᵖ‖.
#pragma once

#include "parameters.h"

enum Part { QUERY, KEY, VALUE, OUTPUT_GRADIENT };

// One image's tokens, which are stored as `Element`s and computed with as floats.
template <class Width, class Element>
struct Tokens {
    const Problem& p;
    const Width width;
    const float* const inverse_scale;
    const Index image;
    const Index channels = p.channels(), first = image * p.tokens();

    INLINE Element* at(void* array, Index row) const { return static_cast<Element*>(array) + row * channels; }
    INLINE const Element* row(Part part, Index token) const {
        return part == OUTPUT_GRADIENT ? at(p.grad_y, first + token) : at(p.qkv, (first + token) * 3 + part);
    }
    INLINE Element* gradient(Part part, Index token) const { return at(p.grad_qkv, (first + token) * 3 + part); }
    INLINE float* norms(Part part, Index token) const { return p.norms + (first + token) * 4 + 2 * part; }
    INLINE const float* position(Part part, Index token) const {
        if (part != KEY || !p.weights.key_pos) return nullptr;
        if (token < p.prefix) return p.weights.key_pos_prefix + token * channels;
        return p.weights.key_pos + (token - p.prefix) * channels;
    }

    // Channels c… of a head, before the feature map.
    template <class Stored>
    INLINE Vec raw(const Stored* row, const float* position, Index head, Index c) const {
        const Vec x = load_first(row + head * width.real + c, width.real - c);
        return position ? x + load_first(position + head * width.real + c, width.real - c) : x;
    }
    INLINE Vec unfocused(Vec x, Index head, Index c) const {
        return (relu(x) + EPSILON) * load(inverse_scale + head * width.padded + c);
    }

    // One head of `count` consecutive tokens, which are all in the prefix or all on the grid.
    template <Part PART>
    INLINE void read_run(Rows to, Index head, Index token, Index count) const {
        const Index stride = PART == OUTPUT_GRADIENT ? channels : 3 * channels, power = width.power;
        const Element* from = row(PART, token);
        const float* table = position(PART, token);
        const float* norm = PART <= KEY && p.weights.scale ? norms(PART, token) : nullptr;
        const auto read_with = [&](const auto& input) LAMBDA {
            for (Index i = 0; !norm && i < count; ++i)
                EACH_CHANNEL(c) store(to[i] + c, input(i, c));
            for (Index i = 0; norm && i < count; ++i) {
                const float inverse_max = norm[4 * i], length = norm[4 * i + 1];
                EACH_CHANNEL(c)
                    store(to[i] + c,
                          whole_power(unfocused(input(i, c), head, c) * inverse_max, power) * length);
            }
        };
        const auto own = [&](Index i, Index c) LAMBDA { return raw(from + i * stride, nullptr, head, c); };
        if (!table) return read_with(own);
        read_with([&](Index i, Index c)
                      LAMBDA { return own(i, c) + raw(table + i * channels, nullptr, head, c); });
    }

    template <Part PART>
    void read(Rows to, const Tile& tile, Index head) const {
        for (Index i = 0; i < tile.count; i += tile.columns)
            read_run<PART>({to[i], to.stride}, head, tile.token[i], tile.columns);
    }

    // The tile and the neighbours that a stencil of side `size` reaches.
    template <Part PART>
    void read_halo(float* halo, const Tile& tile, Index head, Index size) const {
        if (!tile.on_grid) return read<PART>({halo, width.padded}, tile, head);
        const Index reach = size / 2, span = tile.columns + 2 * reach;
        const Index begin = std::max<Index>(tile.left - reach, 0);
        const Index count = std::min(tile.left + tile.columns + reach, p.width) - begin;
        for (Index r = -reach; r < tile.rows + reach; ++r) {
            const Rows line{halo + ((r + tile.margin) * tile.pitch + tile.margin - reach) * width.padded,
                            width.padded};
            const bool inside = tile.top + r >= 0 && tile.top + r < p.height;
            const Index before = inside ? begin - (tile.left - reach) : span,
                        after = inside ? before + count : span;
            for (Index i = 0; i < before; ++i)
                EACH_CHANNEL(c) store(line[i] + c, Vec{});
            for (Index i = after; i < span; ++i)
                EACH_CHANNEL(c) store(line[i] + c, Vec{});
            if (inside)
                read_run<PART>({line[before], line.stride}, head, p.prefix + (tile.top + r) * p.width + begin,
                               count);
        }
    }

    // The first sweep has no product to hide its reads behind, so it asks for keys a few tokens early.
    INLINE void fetch_key(Index token) const {
        if (token >= p.tokens()) return;
        const Element* from = row(KEY, token);
        const float* table = position(KEY, token);
        for (Index c = 0; c < channels; c += LINE) {
            __builtin_prefetch(from + c);
            if (table) __builtin_prefetch(table + c);
        }
    }

    // Fills `norms` for a tile, and adds the keys' φ to `total`, (h, padded).
    template <Part PART>
    void measure(const Tile& tile, float* scratch, float* total) const {
        const Index heads = p.heads, power = width.power;
        const bool mapped = p.weights.scale;
        const Rows u{scratch, heads * width.padded};
        for (Index group = 0; group < tile.count; group += LANES) {
            const Index count = std::min<Index>(LANES, tile.count - group);
            Vec maxima[LANES], squares[LANES], powered_squares[LANES];
            for (Index i = count; i < LANES; ++i) maxima[i] = squares[i] = powered_squares[i] = splat(1);
            for (Index i = 0; i < count; ++i) {
                const Element* from = row(PART, tile.token[group + i]);
                const float* table = position(PART, tile.token[group + i]);
                if (PART == KEY) fetch_key(tile.token[group + i] + 8);
                Vec largest{};
                for (Index head = 0; head < heads; ++head) {
                    EACH_CHANNEL(c) {
                        Vec x = raw(from, table, head, c);
                        if (mapped) x = unfocused(x, head, c);
                        store(u[i] + head * width.padded + c, x);
                        largest = larger(largest, x);
                    }
                }
                maxima[i] = largest;
            }
            Vec length = splat(1);
            if (mapped) {
                const Vec maximum = fold_each([&](int i) LAMBDA { return maxima[i]; }, larger);
                const Vec inverse_max = 1 / maximum;
                for (Index i = 0; i < count; ++i) {
                    Vec plain{}, powered{};
                    const Vec a = splat(inverse_max[i]);
                    for (float* from = u[i]; from < u[i + 1]; from += width.padded) {
                        Vec head_plain{}, head_powered{};  // short chains of sums overlap
                        EACH_CHANNEL(c) {
                            const Vec t = load(from + c) * a, w = whole_power(t, power);
                            head_plain += t * t, head_powered += w * w;
                            if (PART == KEY) store(from + c, w);
                        }
                        plain += head_plain, powered += head_powered;
                    }
                    squares[i] = plain, powered_squares[i] = powered;
                }
                const Vec ratio = sum_each([&](int i) LAMBDA { return squares[i]; }) /
                                  sum_each([&](int i) LAMBDA { return powered_squares[i]; });
                length = maximum * square_root(ratio);
                for (Index i = 0; i < count; ++i) {
                    float* to = norms(PART, tile.token[group + i]);
                    to[0] = inverse_max[i], to[1] = length[i];
                }
            }
            if (PART != KEY) continue;
            fill_zero(u[count], (LANES - count) * u.stride);
            for (Index c = 0; c < u.stride; c += LANES) {
                Vec sum{};
                UNROLL for (int i = 0; i < LANES; ++i) sum += load(u[i] + c) * length[i];
                add_to(total + c, sum);
            }
        }
    }

    // Turns the gradient of φ, in `grad_qkv`, into that of the input. `extra`, (h, padded), is added to it
    // first.
    //
    // With a = 1 / max(u), b = ‖u‖ / ‖tᵖ‖ and s = a (dφ · φ) / ‖t‖²:  du = s t + p a b tᵖ⁻¹ (dφ − s a φ).
    template <Part PART>
    void unmap_gradient(const Tile& tile, const float* extra, float* grad_inverse_scale) const {
        const Index heads = p.heads, power = width.power;
        const auto incoming = [&](const Element* grad, Index head, Index c) LAMBDA {
            const Vec own = raw(grad, nullptr, head, c);
            return extra ? own + load(extra + head * width.padded + c) : own;
        };
        const auto for_vectors = [&](Index token, const auto& visit) LAMBDA {
            const Element* from = row(PART, token);
            const float* table = position(PART, token);
            Element* grad = gradient(PART, token);
            for (Index head = 0; head < heads; ++head)
                EACH_CHANNEL(c)
                    visit(raw(from, table, head, c), incoming(grad, head, c), head, c,
                          grad + head * width.real + c);
        };
        if (!p.weights.scale) {
            for (Index i = 0; extra && i < tile.count; ++i)
                for_vectors(tile.token[i], [&](Vec, Vec grad, Index, Index c, Element* to)
                                               LAMBDA { store_first(to, grad, width.real - c); });
            return;
        }
        for (Index group = 0; group < tile.count; group += LANES) {
            const Index count = std::min<Index>(LANES, tile.count - group);
            Vec products[LANES], squares[LANES];
            for (Index i = count; i < LANES; ++i) products[i] = squares[i] = splat(1);
            for (Index i = 0; i < count; ++i) {
                const float a = norms(PART, tile.token[group + i])[0];
                Vec product{}, square{};
                for_vectors(tile.token[group + i], [&](Vec x, Vec grad, Index head, Index c, Element*) LAMBDA {
                    const Vec t = unfocused(x, head, c) * a;
                    product += grad * whole_power(t, power), square += t * t;
                });
                products[i] = product, squares[i] = square;
            }
            const Vec ratio = sum_each([&](int i) LAMBDA { return products[i]; }) /
                              sum_each([&](int i) LAMBDA { return squares[i]; });
            for (Index i = 0; i < count; ++i) {
                const float* norm = norms(PART, tile.token[group + i]);
                const float a = norm[0], ab = a * norm[1], s = ab * ratio[i];
                for_vectors(
                    tile.token[group + i], [&](Vec x, Vec grad, Index head, Index c, Element* to) LAMBDA {
                        const Index channel = head * width.padded + c;
                        const Vec inverse = load(inverse_scale + channel), floored = relu(x) + EPSILON;
                        const Vec t = floored * inverse * a, lower = whole_power(t, power - 1);
                        const Vec grad_u = s * t + (power * ab) * lower * (grad - (s * ab) * lower * t);
                        add_to(grad_inverse_scale + channel, grad_u * floored);
                        store_first(to, x <= 0 ? Vec{} : grad_u * inverse, width.real - c);
                    });
            }
        }
    }
};
