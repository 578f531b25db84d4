// What the layers share. All of it is private to one instruction set's copy of run.cpp.
#pragma once

#include <cstdint>
#include <cstring>

#include "../network.h"

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 16")

namespace robfast {
namespace {

// A product keeps PIXELS × PANELS panels of sums in registers, and leaves a few for its operands.
#if defined(__AVX512F__)
constexpr int WIDTH = 16, PIXELS = 8, PANELS = 3;
#elif defined(__AVX2__)
constexpr int WIDTH = 8, PIXELS = 6, PANELS = 1;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, PIXELS = 6, PANELS = 1;
#else
constexpr int WIDTH = 4, PIXELS = 2, PANELS = 1;
#endif

constexpr int AHEAD = 16 * PANEL;  // weights that are fetched before their turn

typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef uint32_t Integers __attribute__((vector_size(4 * WIDTH)));

INLINE Vector& vector_at(float* p) { return *reinterpret_cast<Vector*>(p); }
INLINE const Vector& vector_at(const float* p) { return *reinterpret_cast<const Vector*>(p); }
INLINE Vector all(float x) { return x - Vector{}; }
INLINE Vector at_least(Vector x, Vector low) { return low > x ? low : x; }  // NaN stays
INLINE Vector at_most(Vector x, Vector high) { return high < x ? high : x; }
INLINE void store(float* to, Vector x, bool adds) { vector_at(to) = adds ? vector_at(to) + x : x; }

constexpr ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
constexpr ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return ceil_div(a, b) * b; }
constexpr ptrdiff_t lesser(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
constexpr ptrdiff_t greater(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }

INLINE float* pixel_at(const Images& b, ptrdiff_t image, ptrdiff_t y, ptrdiff_t x) {
  return b.data + (b.rows ? b.rows[image] : image) * b.image_stride + y * b.row_stride +
         x * b.pixel_stride;
}

INLINE Images channels_last(float* data, ptrdiff_t count, Shape s) {
  return {s, data, count, s.size(), 1, s.width * s.channels, s.channels};
}

INLINE bool is_channels_last(const Images& b) {
  return !b.rows && b.channel_stride == 1 && b.image_stride == b.size() &&
         (b.width == 1 || b.pixel_stride == b.channels) &&
         (b.height == 1 || b.row_stride == b.width * b.channels);
}

struct Range {
  ptrdiff_t first, end;
};

// The threads that work on the same images: one, or all.
struct Team {
  int rank, size;

  Range share(ptrdiff_t jobs) const { return {jobs * rank / size, jobs * (rank + 1) / size}; }
  void wait() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// Sums for PIXELS inputs and N panels of outputs.
template <int N>
struct Sums {
  static constexpr int PARTS = PANEL / WIDTH, VECTORS = N * PARTS;
  Vector sum[PIXELS][VECTORS];

  INLINE explicit Sums(const float* bias) {
    UNROLL for (int p = 0; p < PIXELS; ++p)
      UNROLL for (int v = 0; v < VECTORS; ++v)
        sum[p][v] = bias ? vector_at(bias + v * WIDTH) : Vector{};
  }

  // One channel: `input(p)` is its value in pixel p.
  template <class Input>
  INLINE void add(Input input, const float* weights, ptrdiff_t panel_stride) {
    Vector w[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v)
      w[v] = vector_at(weights + v / PARTS * panel_stride + v % PARTS * WIDTH);
    if constexpr (N > 1)
      UNROLL for (int n = 0; n < N; ++n) __builtin_prefetch(weights + n * panel_stride + AHEAD);
    UNROLL for (int p = 0; p < PIXELS; ++p) {
      const float x = input(p);
      UNROLL for (int v = 0; v < VECTORS; ++v) sum[p][v] += x * w[v];
    }
  }

  INLINE void write(float* out, ptrdiff_t stride, ptrdiff_t pixels, bool adds) const {
    UNROLL for (int p = 0; p < PIXELS; ++p)
      if (p < pixels)
        UNROLL for (int v = 0; v < VECTORS; ++v)
          store(out + p * stride + v * WIDTH, sum[p][v], adds);
  }
};

template <int N>
struct Count {
  static constexpr int value = N;
};

// Cuts `panels` into groups of at most PANELS, and calls work(Count, first panel) for one of them.
template <class Work>
INLINE void with_group(ptrdiff_t panels, ptrdiff_t group, Work work) {
  const ptrdiff_t groups = ceil_div(panels, PANELS), first = panels * group / groups;
  const ptrdiff_t count = panels * (group + 1) / groups - first;
  if constexpr (PANELS == 3) {
    if (count == 3) return work(Count<3>{}, first);
    if (count == 2) return work(Count<2>{}, first);
  }
  work(Count<1>{}, first);
}

}  // namespace
}  // namespace robfast
