// Every projection is a search for one threshold per row.
// kernels/steps/eager_threshold.py has the formulas.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "../simd.h"

namespace robfast {

enum class Fit { L2_BALL, L1_BALL, LARGEST, LINF_PLANE, L2_PLANE, L1_PLANE };

// Turns each pixel's `room` into the size of its move, so that the sizes' costs add up to the
// budget, or to less if the room runs out. Only the magnitude of `pull` counts.
void fit(Fit kind, const float* pull, float* room, size_t length, float budget);

// What keeps a number's square, and its reciprocal, within float32 once it is divided by the peak.
constexpr float LARGEST_PULL = 1e37f, LEAST_PEAK = 1e-37f;

INLINE float tamed(float x) { return x == x ? smaller(larger(x, -LARGEST_PULL), LARGEST_PULL) : 0; }

// The sum of term(i), within a millionth of its terms' sizes at any length, in a fixed order.
template <typename Term>
INLINE double sum_over(size_t length, Term term) {
  constexpr size_t WIDTH = 32, STRETCH = 16 * WIDTH;
  double totals[WIDTH / 4] = {};
  for (size_t first = 0; first < length; first += STRETCH) {
    float lane[WIDTH] = {};
    size_t i = first;
    for (const size_t end = std::min(first + STRETCH, length); i + WIDTH <= end; i += WIDTH)
#pragma omp simd
      for (size_t k = 0; k < WIDTH; ++k) lane[k] += term(i + k);
    if (first + STRETCH > length)
      for (size_t k = 0; k < length - i; ++k) lane[k] += term(i + k);
#pragma omp simd
    for (size_t k = 0; k < WIDTH / 4; ++k)
      totals[k] += (lane[k] + lane[k + 8]) + (lane[k + 16] + lane[k + 24]);
  }
  double total = 0;
  for (double part : totals) total += part;
  return total;
}

// The largest magnitude of a row without NaN. Floats order as their bits do, which vectorises.
INLINE float peak_of(const float* row, size_t length) {
  int peak = 0;
  for (size_t i = 0; i < length; ++i) {
    int bits;
    std::memcpy(&bits, row + i, sizeof bits);
    peak = std::max(peak, bits & 0x7FFFFFFF);
  }
  float magnitude;
  std::memcpy(&magnitude, &peak, sizeof magnitude);
  return magnitude;
}

}  // namespace robfast
