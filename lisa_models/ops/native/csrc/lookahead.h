// Fetching the next tile from memory while the matrix products of this one keep the processor busy.
//
// A tile's rows are short and far apart, so the processor's own prefetcher finds them too late.
#pragma once

#include "simd.h"

constexpr Index LINE_BYTES = 64, LINE = LINE_BYTES / sizeof(float);  // a cache line, and its floats

struct Lookahead {
    struct Span {
        const char *next, *end;
    };
    static constexpr int CAPACITY = 64;  // more are dropped, which costs only time
    Span spans[CAPACITY];
    int current, count;

    void clear() { current = count = 0; }

    template <class Element>
    void add(const Element* first, Index length) {
        const Span span{reinterpret_cast<const char*>(first), reinterpret_cast<const char*>(first + length)};
        if (count && spans[count - 1].end == span.next)
            spans[count - 1].end = span.end;
        else if (count < CAPACITY)
            spans[count++] = span;
    }

    // The first of `lines` cache lines to fetch, or null. They may overrun their span: prefetching never
    // faults.
    INLINE const char* take(Index lines) {
        if (current == count) return nullptr;
        Span& span = spans[current];
        const char* first = span.next;
        if ((span.next += lines * LINE_BYTES) >= span.end) ++current;
        return first;
    }
};

inline thread_local Lookahead lookahead;
