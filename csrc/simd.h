// What the sweeps over rows share.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__GLIBC__)
#define ROBFAST_CLONES __attribute__((target_clones("default", "avx2", "avx512f")))
#else
#define ROBFAST_CLONES
#endif
// Helpers are compiled for a clone's instruction set only if they are inlined into it.
#define INLINE __attribute__((always_inline)) inline
#define ALWAYS __attribute__((always_inline))  // the same, for a lambda

namespace robfast {

// Below this many elements, waking a second thread costs more than it saves.
constexpr size_t THREADED_ELEMENTS = 1 << 15;

INLINE float smaller(float a, float b) { return a < b ? a : b; }
INLINE float larger(float a, float b) { return a > b ? a : b; }

}  // namespace robfast
