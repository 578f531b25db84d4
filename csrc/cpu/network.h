// A convolutional network with fixed, packed float32 weights, for the search copy of a model on a
// CPU. One call takes a batch through all its layers, a few images at a time, so that they stay in
// cache. kernels/cpu/network.py packs the weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace robfast {

// Channels go in panels of so many. Between layers, images are channels-last in whole panels.
constexpr int PANEL = 16;

struct Shape {
  ptrdiff_t channels, height, width;

  ptrdiff_t size() const { return channels * height * width; }
};

// A batch in any memory layout. Strides count floats.
struct Images : Shape {
  float* data;
  ptrdiff_t count, image_stride, channel_stride, row_stride, pixel_stride;
  const int64_t* rows = nullptr;  // where each image is, if they are scattered
};

// Each computed pixel has spread² groups of channels, which become a spread × spread block of the
// output, moved up and left by `shift`. That makes the transpose of a strided convolution.
struct Window {
  int size, stride, padding, spread, shift;
};

// weights: [panel, size, size, input channel, PANEL], or for Winograd's algorithm, which takes 3 ×
// 3 filters on whole panels, [36, panel, input channel, PANEL]. bias: [panel, PANEL].
struct Filter {
  const float *weights, *bias;
  Window window;
  bool is_winograd;
  size_t weight_count, bias_count;
};

enum class Operation { CONVOLVE, COPY, AVERAGE, MAXIMUM };
enum class Activation { NONE, RAMP, SIGMOID, TANH, SILU, GELU };

// As in robfast/model/slopes.py.
struct Ramp {
  float low, high, leak;
  bool is_closed;
};

constexpr int IMAGE = -1, NOTHING = -2;
constexpr int LARGEST_MAXIMUM = 5;  // the side of its window

// activation(operation(scale · source + shift) + addend)
struct Layer {
  Operation operation = Operation::CONVOLVE;
  int source = IMAGE, addend = NOTHING;  // earlier layers
  Shape in{}, out{};
  const float *scale = nullptr, *shift = nullptr;  // for each channel; in a copy, or of the image
  Filter forth{}, back{};                          // a pooling has only `forth.window`
  Activation activation = Activation::NONE;
  Ramp ramp{};
  const float* spreads = nullptr;  // of a ramp or a maximum: each channel's, at a width of 1

  // The network sets the rest.
  ptrdiff_t saved = 0;  // what the layers before it save
  int last_user = NOTHING, buffer = 0;

  // Floats of an image that the backward pass needs: slopes, or a maximum's input.
  ptrdiff_t saves() const {
    if (operation == Operation::MAXIMUM) return in.size();
    return activation == Activation::NONE ? 0 : out.size();
  }
};

// The last layer is a plain convolution, and only convolutions read the image.
struct Network {
  // Throws std::invalid_argument if the layers do not fit together.
  explicit Network(std::vector<Layer> layers);

  std::vector<Layer> layers;
  ptrdiff_t weights = 0, saved_size = 0, products = 0, largest = 1;  // all but the first per image
  int buffers = 0, last_reader = 0;                                  // of the image
};

// Forward, `from` has the images and `to` gets the outputs. Backward, `from` has the outputs'
// gradient and `to` gets the images'.
struct Pass {
  Images from, to;
  bool is_backward;
  const float* widths;  // of each image's soft slopes
  float* saved;         // by the forward pass for the backward one, or null
  int threads;
  const int64_t* origins =
      nullptr;  // backward: each image's row in the forward pass, if not its own
};

// layers/run.cpp, compiled for each instruction set.
namespace baseline {
void run(const Network& network, const Pass& pass);
}
namespace avx2 {
void run(const Network& network, const Pass& pass);
}
namespace avx512 {
void run(const Network& network, const Pass& pass);
}

}  // namespace robfast
