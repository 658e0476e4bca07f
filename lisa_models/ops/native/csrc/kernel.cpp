// The fused CPU kernel's entry points. They return 0, or 1 when memory ran out.
#include "backward.h"
#include "forward.h"
#include "landmark.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Large outputs are fresh memory, and faulting it in 4 KB at a time takes a fifth of the call.
static void ask_for_huge_pages([[maybe_unused]] void* array, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t PAGE = 2 << 20;
    const uintptr_t begin = (uintptr_t(array) + PAGE - 1) / PAGE * PAGE,
                    end = (uintptr_t(array) + bytes) / PAGE * PAGE;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class Work>
static int status_of(const Work& work) {
    try {
        work();
        return 0;
    } catch (const std::bad_alloc&) {
        return 1;
    }
}

template <template <class, class> class Direction, class Element>
static void run(const Problem& p) {
    const bool cubic = p.power == 3 || !p.weights.scale;
    if (cubic && p.head_width == 32)
        Direction<FixedWidth<32>, Element>(p, {}).run();
    else if (cubic && p.head_width == 64)
        Direction<FixedWidth<64>, Element>(p, {}).run();
    else
        Direction<AnyWidth, Element>(p, {p.head_width, p.padded(), p.power}).run();
}

EXPORT int lisa_forward(const Problem* p) {
    ask_for_huge_pages(p->y, p->output_bytes());
    return status_of([&] { p->is_bf16 ? run<Forward, Bf16>(*p) : run<Forward, float>(*p); });
}

EXPORT int lisa_backward(const Problem* p) {
    ask_for_huge_pages(p->grad_qkv, 3 * p->output_bytes());
    return status_of([&] { p->is_bf16 ? run<Backward, Bf16>(*p) : run<Backward, float>(*p); });
}

EXPORT int landmark_assign(const landmark::Clustering* p) {
    return status_of([&] { landmark::assign(*p); });
}

EXPORT int landmark_attend(const landmark::Attention* p) {
    return status_of([&] { landmark::Attend(*p).run(); });
}

EXPORT int lisa_is_threaded() {
#if defined(_OPENMP)
    return 1;
#else
    return 0;
#endif
}
