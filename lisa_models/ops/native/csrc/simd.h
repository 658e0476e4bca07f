// Vectors of floats, as wide as the instruction set that this copy is built for.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#if defined(__SSE__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Index = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
INLINE void add_to(float* to, Vec x) { store(to, load(to) + x); }

// A NaN in `b` passes through. Left to itself, GCC compares and blends when one side is a constant.
INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
    return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

// One bit for each lane in which a comparison holds.
INLINE uint32_t lane_bits(IntVec holds) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(holds));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(__m256(holds));
#else
    return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
#endif
}

INLINE Vec relu(Vec x) { return larger(Vec{}, x); }

// The upper half of a float's bits.
using Bf16 = uint16_t;
typedef Bf16 Bf16Vec __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

// GCC would widen a vector in two halves.
INLINE Vec load(const Bf16* from) {
    const Bf16Vec x = *reinterpret_cast<const Bf16Vec*>(from);
#if defined(__AVX512F__)
    return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16);
#elif defined(__AVX2__)
    return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
    return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

// To the nearest, and a tie to the even one, as torch rounds. That could carry a NaN over into zero.
INLINE Bits rounded(Vec x) { return x == x ? (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16 : 0x7fc0; }
INLINE void store(Bf16* to, Vec x) {
    *reinterpret_cast<Bf16Vec*>(to) = __builtin_convertvector(rounded(x), Bf16Vec);
}

// Two bf16 numbers in each lane, and their products. In assembly, so that the AVX-512 build still serves a
// processor that lacks them. The other builds do the same arithmetic slowly, for the tests.
#if defined(__AVX512F__)
INLINE Vec paired(Vec low, Vec high) {
    constexpr Bits LANE{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i halves;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low), "v"(high));
    return Vec(_mm512_permutexvar_epi16(__m512i(LANE | (LANE + 16) << 16), halves));
}
INLINE Vec add_pair_products(Vec sum, Bits a, Bits b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
INLINE Vec paired(Vec low, Vec high) { return Vec(rounded(low) | rounded(high) << 16); }
INLINE Vec add_pair_products(Vec sum, Bits a, Bits b) {
    return sum + Vec(a >> 16 << 16) * Vec(b >> 16 << 16) + Vec(a << 16) * Vec(b << 16);
}
#endif

// Up to `count` numbers; the other lanes are zero.
template <class Element>
INLINE Vec load_first(const Element* from, Index count) {
    if (count >= LANES) return load(from);
#if defined(__AVX512F__)
    if constexpr (sizeof(Element) == 4) return _mm512_maskz_loadu_ps(count > 0 ? (1 << count) - 1 : 0, from);
#endif
    Element some[LANES] = {};
    for (int lane = 0; lane < count; ++lane) some[lane] = from[lane];
    return load(some);
}

template <class Element>
INLINE void store_first(Element* to, Vec x, Index count) {
    if (count >= LANES) return store(to, x);
    Element all[LANES];
    store(all, x);
    for (int lane = 0; lane < count; ++lane) to[lane] = all[lane];
}

INLINE Vec square_root(Vec x) {
    for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

INLINE Vec whole_power(Vec x, Index power) {
    if (power == 3) return x * x * x;
    if (power == 2) return x * x;
    Vec result = splat(1);
    for (Index i = 0; i < power; ++i) result *= x;
    return result;
}

// exp(x) for x <= 0: 2^m exp(f) with |f| <= ln(2)/2, and a Taylor series for exp(f).
INLINE Vec exp_nonpositive(Vec x) {
    const Vec clamped = larger(splat(-87), x);
    const IntVec m = __builtin_convertvector(clamped * 1.44269504f - 0.5f, IntVec);
    const Vec whole = __builtin_convertvector(m, Vec);
    const Vec f = clamped - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts
    Vec series = splat(1.f / 5040);
    UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series =
        series * f + term;
    return x < -87 ? Vec{} : series * (Vec)((m + 127) << 23);
}

// Lane `lane` of a shuffle of two vectors that takes every other element (within groups of four lanes, which
// is cheap everywhere) or every other group.
template <bool GROUPS, int ODD>
constexpr int source_lane(int lane) {
    if (GROUPS) return (lane / 4 * 2 + ODD) * 4 + lane % 4;
    return (lane & 2 ? LANES : 0) + lane / 4 * 4 + lane % 2 * 2 + ODD;
}

template <bool GROUPS, int ODD, int... LANE>
INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source_lane<GROUPS, ODD>(LANE)...);
#else
    return __builtin_shuffle(a, b, IntVec{source_lane<GROUPS, ODD>(LANE)...});
#endif
}

// Lane i of the result folds the lanes of vector(i). Folding LANES vectors at once takes two shuffles for
// each.
template <int COUNT = LANES, class Source, class Fold>
INLINE Vec fold_each(const Source& vector, const Fold& fold, int first = 0) {
    if constexpr (COUNT == 1) {
        return vector(first);
    } else {
        const Vec a = fold_each<COUNT / 2>(vector, fold, first);
        const Vec b = fold_each<COUNT / 2>(vector, fold, first + COUNT / 2);
        constexpr std::make_integer_sequence<int, LANES> lanes;
        return fold(every_other<(COUNT > 4), 0>(a, b, lanes), every_other<(COUNT > 4), 1>(a, b, lanes));
    }
}

template <class Source>
INLINE Vec sum_each(const Source& vector) {
    return fold_each(vector, [](Vec a, Vec b) LAMBDA { return a + b; });
}

// Features at the ReLU floor are near 1e-19, so their products are denormal, and those are very slow.
struct FlushDenormals {
#if defined(__SSE__)
    const unsigned previous = _mm_getcsr();
    FlushDenormals() { _mm_setcsr(previous | 0x8040); }
    ~FlushDenormals() { _mm_setcsr(previous); }
#else
    FlushDenormals() {}
#endif
};
