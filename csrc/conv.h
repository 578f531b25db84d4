// Float32 convolutions with fixed, packed weights, for the search copy of a model on a CPU.
// kernels/convolution.py packs the weights, and casts the input gradient as another convolution.
#pragma once

#include <cstddef>

namespace robfast {

// Output channels per packed panel of weights.
constexpr int PANEL = 16;

// A batch in any memory layout. Strides count floats.
struct Images {
  float* data;
  ptrdiff_t count, channels, height, width;
  ptrdiff_t image_stride, channel_stride, row_stride, pixel_stride;

  float* at(ptrdiff_t image, ptrdiff_t y, ptrdiff_t x) const {
    return data + image * image_stride + y * row_stride + x * pixel_stride;
  }
};

// Each computed pixel has spread² groups of channels, which become a spread × spread block of the
// output, moved up and left by `shift`. That makes the transpose of a strided convolution.
struct Window {
  int size, stride, padding, spread, shift;
};

// weights: [panel, size, size, input channel, PANEL]. bias: [panel, PANEL].
void convolve_directly(Images in, Images out, const float* weights, const float* bias,
                       Window window, int threads);

// 3 × 3, stride 1, padding 1, by Winograd's F(4 × 4, 3 × 3): a quarter of the multiplications.
// Both batches are channels-last, in whole panels. weights: [36, panel, input channel, PANEL].
void convolve_winograd(Images in, Images out, const float* weights, const float* bias, int threads);

}  // namespace robfast
