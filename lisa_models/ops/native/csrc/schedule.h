// Dividing a call among threads, and their memory. The division is static, so results repeat exactly.
#pragma once

#include <memory>
#include <new>
#include <numeric>

#include "tile.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif
#if defined(_OPENMP)
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
#endif

// Hands out cache-line-aligned arrays. `build` runs its argument twice: to measure, then to place.
class Arena {
    struct Free {
        void operator()(float* memory) const { operator delete(memory, std::align_val_t(64)); }
    };
    std::unique_ptr<float, Free> memory;
    Index capacity = 0, used = 0;
    bool placing = false;

public:
    float* take(Index floats) {
        float* start = placing ? memory.get() + used : nullptr;
        used += divide_up(floats, 16) * 16;
#if defined(__SANITIZE_ADDRESS__)
        if (placing) ASAN_UNPOISON_MEMORY_REGION(start, floats * sizeof(float));
        used += 64;  // a poisoned gap, so that an overrun into the next array is caught
#endif
        return start;
    }

    template <class Layout>
    void build(const Layout& layout) {
        placing = false, used = 0;
        layout();
        if (used > capacity) {
            memory.reset(), capacity = 0;
            memory.reset(static_cast<float*>(operator new(used * sizeof(float), std::align_val_t(64))));
            capacity = used;
        }
#if defined(__SANITIZE_ADDRESS__)
        ASAN_POISON_MEMORY_REGION(memory.get(), capacity * sizeof(float));
#endif
        placing = true, used = 0;
        layout();
    }
};

// Where a step runs: on one part (a chunk of tiles, or a head) of one image. `slot` indexes the image's
// temporaries.
struct Job {
    Index image, slot, part, thread;
};

template <class Work>
struct Step {
    Index parts;
    Work work;
};
template <class Work>
Step(Index, Work) -> Step<Work>;

struct Schedule {
    Index batch, threads, chunks, slots;

    Schedule(const Problem& p, const Tiling& tiling) : batch(p.batch), threads(p.threads) {
        const Index even_split = threads / std::gcd(batch, threads);
        chunks = batch >= 4 * threads ? 1 : std::min(even_split, tiling.grid_tiles);
        threads = std::min(threads, batch * chunks);
        slots = chunks == 1 ? threads : batch;
    }

    // With images to go round, a thread takes each through every step while it is in cache, and never waits.
    template <class... Steps>
    void run(const Steps&... steps) const {
#pragma omp parallel num_threads(threads)
        {
            const FlushDenormals flush;
            const Index thread = omp_get_thread_num();
            if (chunks == 1) {
#pragma omp for schedule(static) nowait
                for (Index image = 0; image < batch; ++image) (run_alone(steps, image, thread), ...);
            } else {
                (run_together(steps, thread), ...);
            }
        }
    }

    template <class Work>
    void run_alone(const Step<Work>& step, Index image, Index thread) const {
        for (Index part = 0; part < step.parts; ++part) step.work(Job{image, thread, part, thread});
    }

    template <class Work>
    void run_together(const Step<Work>& step, Index thread) const {
#pragma omp for schedule(static)
        for (Index i = 0; i < batch * step.parts; ++i)
            step.work(Job{i / step.parts, i / step.parts, i % step.parts, thread});
    }
};
