// Soft slopes on a CPU, each in one sweep.
// kernels/activation/slopes.py is the reference.
#pragma once

#include <cstddef>

namespace robfast {

// A unit's spread is its image's width times its channel's scale.
struct Spreads {
  const float *widths, *scales;
  ptrdiff_t images, channels;
};

// x and slope: [image, outer, channel, inner], which covers both of torch's layouts.
void sigmoid_slope(const float* x, float* slope, ptrdiff_t outer, ptrdiff_t inner, Spreads spreads,
                   bool is_closed, int threads);

// One axis of a pooling.
struct Side {
  ptrdiff_t inputs, outputs, size, stride, padding;
};

// x, gradient and x_gradient: [image, row, column, channel].
void share_among_windows(const float* x, const float* gradient, float* x_gradient, Side down,
                         Side across, Spreads spreads, int threads);

}  // namespace robfast
