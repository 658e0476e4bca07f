// The fused CPU kernel's entry points. They return 0, or 1 when memory ran out.
#include "backward.h"
#include "forward.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

template <template <class> class Direction>
static int run(const Problem& p) {
    try {
        if (p.head_width == 32) Direction<FixedWidth<32>>(p, {}).run();
        else if (p.head_width == 64) Direction<FixedWidth<64>>(p, {}).run();
        else Direction<AnyWidth>(p, {p.head_width, p.padded()}).run();
        return 0;
    } catch (const std::bad_alloc&) {
        return 1;
    }
}

EXPORT int lisa_forward(const Problem* p) { return run<Forward>(*p); }

EXPORT int lisa_backward(const Problem* p) { return run<Backward>(*p); }

EXPORT int lisa_is_threaded() {
#if defined(_OPENMP)
    return 1;
#else
    return 0;
#endif
}
