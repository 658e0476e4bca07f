// Fetching the next tile from memory while the matrix products of this one keep the processor busy.
//
// A tile's rows are short and far apart, so the processor's own prefetcher finds them too late.
#pragma once

#include "simd.h"

constexpr Index LINE = 16;  // floats in a cache line

struct Lookahead {
    struct Span {
        const float *next, *end;
    };
    static constexpr int CAPACITY = 64;  // more are dropped, which costs only time
    Span spans[CAPACITY];
    int current, count;

    void clear() { current = count = 0; }

    void add(const float* begin, Index floats) {
        if (count && spans[count - 1].end == begin)
            spans[count - 1].end += floats;
        else if (count < CAPACITY)
            spans[count++] = {begin, begin + floats};
    }

    // The first of `lines` cache lines to fetch, or null. They may overrun their span: prefetching never
    // faults.
    INLINE const float* take(Index lines) {
        if (current == count) return nullptr;
        Span& span = spans[current];
        const float* first = span.next;
        if ((span.next += lines * LINE) >= span.end) ++current;
        return first;
    }
};

inline thread_local Lookahead lookahead;
