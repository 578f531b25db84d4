#include "slopes.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "../simd.h"

namespace robfast {
namespace {

constexpr float STEEPEST = 1e30f, REACH = 20;

// Exactly 0 beyond -REACH. NaN gives 0 too.
INLINE float sigmoid(float t) {
  const float power = -1.442695f * smaller(larger(t, -REACH), REACH);
  const int32_t biased = int32_t(power + 127.5f), bits = biased << 23;
  const float f = power - float(biased - 127);
  float whole;
  std::memcpy(&whole, &bits, sizeof whole);
  const float part = 1 + f * (0.6931472f + f * (0.2402265f + f * (0.0558755f + f * 0.0096785f)));
  return t > -REACH ? 1 / (1 + whole * part) : 0;
}

INLINE void set_steepness(float* steep, Spreads s, ptrdiff_t image) {
  for (ptrdiff_t c = 0; c < s.channels; ++c)
    steep[c] = smaller(1 / (s.widths[image] * s.scales[c]), STEEPEST);
}

INLINE float rise(float x, float steep, float tie) {
  return sigmoid(x * steep + (steep < STEEPEST ? 0 : tie));
}

ROBFAST_CLONES void slope_of_image(const float* __restrict x, float* __restrict slope,
                                   ptrdiff_t outer, ptrdiff_t inner, const Spreads s,
                                   ptrdiff_t image, float tie, float* __restrict steep) {
  set_steepness(steep, s, image);
  for (ptrdiff_t o = 0; o < outer; ++o, x += s.channels * inner, slope += s.channels * inner)
    if (inner == 1)
      for (ptrdiff_t c = 0; c < s.channels; ++c) slope[c] = rise(x[c], steep[c], tie);
    else
      for (ptrdiff_t c = 0; c < s.channels; ++c)
        for (ptrdiff_t i = c * inner; i < (c + 1) * inner; ++i)
          slope[i] = rise(x[i], steep[c], tie);
}

// `scratch` has room for three pixels and a window.
ROBFAST_CLONES void share_in_image(const float* x, const float* gradient, float* x_gradient,
                                   const Side down, const Side across, const Spreads s,
                                   ptrdiff_t image, float* scratch) {
  const ptrdiff_t n = s.channels;
  float *steep = scratch, *most = steep + n, *total = most + n, *weights = total + n;
  set_steepness(steep, s, image);
  std::fill_n(x_gradient, down.inputs * across.inputs * n, 0.0f);
  std::vector<ptrdiff_t> window;
  for (ptrdiff_t row = 0; row < down.outputs; ++row)
    for (ptrdiff_t column = 0; column < across.outputs; ++column, gradient += n) {
      const ptrdiff_t top = row * down.stride - down.padding;
      const ptrdiff_t left = column * across.stride - across.padding;
      const ptrdiff_t bottom = std::min(top + down.size, down.inputs);
      const ptrdiff_t right = std::min(left + across.size, across.inputs);
      window.clear();
      for (ptrdiff_t i = std::max<ptrdiff_t>(top, 0); i < bottom; ++i)
        for (ptrdiff_t j = std::max<ptrdiff_t>(left, 0); j < right; ++j)
          window.push_back((i * across.inputs + j) * n);

      std::fill_n(most, n, -std::numeric_limits<float>::infinity());
      std::fill_n(total, n, 0.0f);
      for (ptrdiff_t at : window)
#pragma omp simd
        for (ptrdiff_t c = 0; c < n; ++c) most[c] = larger(x[at + c], most[c]);
      for (size_t k = 0; k < window.size(); ++k) {
        const float* pixel = x + window[k];
#pragma omp simd
        for (ptrdiff_t c = 0; c < n; ++c)
          total[c] += weights[k * n + c] = sigmoid((pixel[c] - most[c]) * steep[c]);
      }
#pragma omp simd
      for (ptrdiff_t c = 0; c < n; ++c) total[c] = gradient[c] / total[c];
      for (size_t k = 0; k < window.size(); ++k) {
        float* pixel = x_gradient + window[k];
#pragma omp simd
        for (ptrdiff_t c = 0; c < n; ++c) pixel[c] += weights[k * n + c] * total[c];
      }
    }
}

}  // namespace

void sigmoid_slope(const float* x, float* slope, ptrdiff_t outer, ptrdiff_t inner, Spreads spreads,
                   bool is_closed, [[maybe_unused]] int threads) {
  const ptrdiff_t length = outer * spreads.channels * inner;
#pragma omp parallel num_threads(threads) if (size_t(spreads.images * length) >= THREADED_ELEMENTS)
  {
    std::vector<float> steep(spreads.channels);
#pragma omp for schedule(static) nowait
    for (ptrdiff_t i = 0; i < spreads.images; ++i)
      slope_of_image(x + i * length, slope + i * length, outer, inner, spreads, i,
                     is_closed ? REACH : -REACH, steep.data());
  }
}

void share_among_windows(const float* x, const float* gradient, float* x_gradient, Side down,
                         Side across, Spreads spreads, [[maybe_unused]] int threads) {
  const ptrdiff_t inputs = down.inputs * across.inputs * spreads.channels;
  const ptrdiff_t outputs = down.outputs * across.outputs * spreads.channels;
#pragma omp parallel num_threads(threads) if (size_t(spreads.images * inputs) >= THREADED_ELEMENTS)
  {
    std::vector<float> scratch((3 + down.size * across.size) * spreads.channels);
#pragma omp for schedule(static) nowait
    for (ptrdiff_t i = 0; i < spreads.images; ++i)
      share_in_image(x + i * inputs, gradient + i * outputs, x_gradient + i * inputs, down, across,
                     spreads, i, scratch.data());
  }
}

}  // namespace robfast
