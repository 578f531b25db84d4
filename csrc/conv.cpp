#include "conv.h"

#include <algorithm>
#include <cstring>
#include <vector>

#if defined(__x86_64__) && defined(__GLIBC__)
#define ROBFAST_CLONES __attribute__((target_clones("default", "fma")))
#else
#define ROBFAST_CLONES
#endif
#define INLINE [[gnu::always_inline]] inline

namespace robfast {
namespace {

typedef float Vector __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int WIDTH = 8;
// Six pixels by two vectors leave four of AVX's sixteen registers for the operands.
constexpr int PIXELS = 6;

INLINE Vector& vector_at(float* p) { return *reinterpret_cast<Vector*>(p); }
INLINE const Vector& vector_at(const float* p) { return *reinterpret_cast<const Vector*>(p); }
constexpr ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }

// One panel of outputs for PIXELS inputs, each of `rows` stretches of `length` floats.
INLINE void multiply(const float* const (&inputs)[PIXELS], int rows, ptrdiff_t row_stride,
                     ptrdiff_t length, const float* weights, const float* bias, float* out,
                     ptrdiff_t out_stride) {
  Vector low[PIXELS], high[PIXELS];
#pragma GCC unroll 6
  for (int p = 0; p < PIXELS; ++p) low[p] = vector_at(bias), high[p] = vector_at(bias + WIDTH);
  for (int row = 0; row < rows; ++row)
    for (ptrdiff_t i = row * row_stride, end = i + length; i < end; ++i, weights += PANEL) {
      const Vector first = vector_at(weights), second = vector_at(weights + WIDTH);
#pragma GCC unroll 6
      for (int p = 0; p < PIXELS; ++p) {
        low[p] += inputs[p][i] * first;
        high[p] += inputs[p][i] * second;
      }
    }
#pragma GCC unroll 6
  for (int p = 0; p < PIXELS; ++p) {
    vector_at(out + p * out_stride) = low[p];
    vector_at(out + p * out_stride + WIDTH) = high[p];
  }
}

// Copies `pixels` pixels between two layouts, in the order that is quicker for them.
INLINE void copy_pixels(float* to, ptrdiff_t to_pixel, ptrdiff_t to_channel, const float* from,
                        ptrdiff_t from_pixel, ptrdiff_t from_channel, ptrdiff_t pixels,
                        ptrdiff_t channels) {
  if (to_channel == 1 && from_channel == 1 && channels % WIDTH == 0) {
    for (ptrdiff_t p = 0; p < pixels; ++p)
      for (ptrdiff_t c = 0; c < channels; c += WIDTH)
        vector_at(to + p * to_pixel + c) = vector_at(from + p * from_pixel + c);
  } else {
    for (ptrdiff_t c = 0; c < channels; ++c)
      for (ptrdiff_t p = 0; p < pixels; ++p)
        to[p * to_pixel + c * to_channel] = from[p * from_pixel + c * from_channel];
  }
}

struct Direct {
  Images in, out;
  const float *weights, *bias;
  Window w;

  ptrdiff_t computed(ptrdiff_t outputs) const { return ceil_div(outputs + w.shift, w.spread); }
  ptrdiff_t padded(ptrdiff_t outputs) const { return (computed(outputs) - 1) * w.stride + w.size; }
  ptrdiff_t depth() const { return ceil_div(out.channels * w.spread * w.spread, PANEL) * PANEL; }
  ptrdiff_t source_size() const { return padded(out.height) * padded(out.width) * in.channels; }
  ptrdiff_t result_size() const {
    return (computed(out.height) * computed(out.width) + PIXELS) * depth();
  }
};

// `source` comes zeroed, and its margins stay so from image to image.
ROBFAST_CLONES void convolve_image(const Direct d, ptrdiff_t image, float* source, float* result) {
  const auto& [in, out, weights, bias, w] = d;
  const ptrdiff_t columns = d.computed(out.width), pixels = d.computed(out.height) * columns;
  const ptrdiff_t row_stride = d.padded(out.width) * in.channels, depth = d.depth();

  const ptrdiff_t used = std::min(in.width, d.padded(out.width) - w.padding);
  for (ptrdiff_t y = 0; y < std::min(in.height, d.padded(out.height) - w.padding); ++y)
    copy_pixels(source + (y + w.padding) * row_stride + w.padding * in.channels, in.channels, 1,
                in.at(image, y, 0), in.pixel_stride, in.channel_stride, used, in.channels);

  for (ptrdiff_t first = 0, y = 0, x = 0; first < pixels; first += PIXELS) {
    const float* inputs[PIXELS];
    for (int p = 0; p < PIXELS; ++p) {
      inputs[p] =
          first + p < pixels ? source + (y * row_stride + x * in.channels) * w.stride : source;
      if (++x == columns) x = 0, ++y;
    }
    for (ptrdiff_t k = 0; k < depth; k += PANEL)
      multiply(inputs, w.size, row_stride, w.size * in.channels,
               weights + k * w.size * w.size * in.channels, bias + k, result + first * depth + k,
               depth);
  }

  for (int x = 0; x < std::min<ptrdiff_t>(w.spread, out.width); ++x) {
    const int column = (x + w.shift) / w.spread, across = (x + w.shift) % w.spread;
    const ptrdiff_t count = ceil_div(out.width - x, w.spread);
    for (ptrdiff_t y = 0, row = 0, down = w.shift; y < out.height; ++y) {
      const float* from =
          result + (row * columns + column) * depth + (down * w.spread + across) * out.channels;
      copy_pixels(out.at(image, y, x), out.pixel_stride * w.spread, out.channel_stride, from, depth,
                  1, count, out.channels);
      if (++down == w.spread) down = 0, ++row;
    }
  }
}

// Winograd's algorithm (Lavin and Gray, 2016) turns each 6 × 6 tile into 36 independent products.
constexpr int POINTS = 36;
// Tiles per sweep over the weights: enough to hide their traffic, few enough to stay in cache.
constexpr int TILES = 16 * PIXELS;

struct Tile {
  ptrdiff_t image, y, x;

  Tile(const Images& images, ptrdiff_t index) {
    const ptrdiff_t across = ceil_div(images.width, 4), down = ceil_div(images.height, 4);
    image = index / (across * down), y = index / across % down * 4, x = index % across * 4;
  }
};

INLINE void transform_inputs(Vector* v, int s) {
  const Vector a = v[4 * s] - 4.0f * v[2 * s], b = v[3 * s] - 4.0f * v[s];
  const Vector c = v[4 * s] - v[2 * s], e = 2.0f * (v[3 * s] - v[s]);
  v[0] = 4.0f * v[0] - 5.0f * v[2 * s] + v[4 * s];
  v[5 * s] = 4.0f * v[s] - 5.0f * v[3 * s] + v[5 * s];
  v[s] = a + b, v[2 * s] = a - b, v[3 * s] = c + e, v[4 * s] = c - e;
}

INLINE void transform_outputs(Vector* v, int s) {
  const Vector a = v[s] + v[2 * s], b = v[s] - v[2 * s];
  const Vector c = v[3 * s] + v[4 * s], e = v[3 * s] - v[4 * s];
  v[0] += a + c;
  v[s] = b + 2.0f * e, v[2 * s] = a + 4.0f * c, v[3 * s] = b + 8.0f * e + v[5 * s];
}

ROBFAST_CLONES void read_tile(const Images in, Tile tile, float* to, ptrdiff_t point_stride) {
  const float* from[POINTS];
  for (int i = 0; i < POINTS; ++i) {
    const ptrdiff_t y = tile.y + i / 6 - 1, x = tile.x + i % 6 - 1;
    from[i] = y >= 0 && y < in.height && x >= 0 && x < in.width ? in.at(tile.image, y, x) : nullptr;
  }
  for (ptrdiff_t c = 0; c < in.channels; c += WIDTH) {
    Vector v[POINTS];
    for (int i = 0; i < POINTS; ++i) v[i] = from[i] ? vector_at(from[i] + c) : Vector{};
    for (int i = 0; i < 6; ++i) transform_inputs(v + i, 6);
    for (int i = 0; i < 6; ++i) transform_inputs(v + 6 * i, 1);
    for (int i = 0; i < POINTS; ++i) vector_at(to + i * point_stride + c) = v[i];
  }
}

ROBFAST_CLONES void write_tile(const Images out, Tile tile, const float* from,
                               ptrdiff_t point_stride, const float* bias) {
  const int rows = int(std::min<ptrdiff_t>(4, out.height - tile.y));
  const int columns = int(std::min<ptrdiff_t>(4, out.width - tile.x));
  for (ptrdiff_t c = 0; c < out.channels; c += WIDTH) {
    Vector v[POINTS];
    for (int i = 0; i < POINTS; ++i) v[i] = vector_at(from + i * point_stride + c);
    for (int i = 0; i < 6; ++i) transform_outputs(v + i, 6);
    for (int y = 0; y < rows; ++y) {
      transform_outputs(v + 6 * y, 1);
      for (int x = 0; x < columns; ++x)
        vector_at(out.at(tile.image, tile.y + y, tile.x + x) + c) =
            v[6 * y + x] + vector_at(bias + c);
    }
  }
}

ROBFAST_CLONES void multiply_tiles(const float* tiles, ptrdiff_t count, ptrdiff_t channels,
                                   const float* weights, float* out, ptrdiff_t out_stride) {
  static constexpr float ZERO[PANEL] = {};
  for (ptrdiff_t first = 0; first < count; first += PIXELS) {
    const float* inputs[PIXELS];
    for (int p = 0; p < PIXELS; ++p) inputs[p] = tiles + std::min(first + p, count - 1) * channels;
    multiply(inputs, 1, 0, channels, weights, ZERO, out + first * out_stride, out_stride);
  }
}

// Kept between calls: fresh memory costs a page fault for every 4 KB.
float* scratch(size_t floats) {
  thread_local std::vector<float> memory;
  if (memory.size() < floats + PANEL) memory.resize(floats + PANEL);
  return memory.data() + (-reinterpret_cast<size_t>(memory.data()) / sizeof(float)) % PANEL;
}

}  // namespace

void convolve_directly(Images in, Images out, const float* weights, const float* bias,
                       Window window, [[maybe_unused]] int threads) {
  const Direct direct{in, out, weights, bias, window};
#pragma omp parallel num_threads(threads) if (in.count > 1)
  {
    float* result = scratch(direct.result_size() + direct.source_size());
    float* source = result + direct.result_size();
    std::memset(source, 0, direct.source_size() * sizeof(float));
#pragma omp for schedule(static) nowait
    for (ptrdiff_t image = 0; image < in.count; ++image)
      convolve_image(direct, image, source, result);
  }
}

void convolve_winograd(Images in, Images out, const float* weights, const float* bias,
                       [[maybe_unused]] int threads) {
  const ptrdiff_t tiles = in.count * ceil_div(in.height, 4) * ceil_div(in.width, 4);
  const ptrdiff_t panels = out.channels / PANEL;
  // The extra cache line keeps a tile's 36 points out of one cache set.
  const ptrdiff_t in_stride = TILES * in.channels + PANEL,
                  out_stride = TILES * out.channels + PANEL;
  float* const source = scratch(POINTS * (in_stride + out_stride));
  float* const result = source + POINTS * in_stride;
#pragma omp parallel num_threads(threads)
  for (ptrdiff_t first = 0; first < tiles; first += TILES) {
    const ptrdiff_t count = std::min<ptrdiff_t>(TILES, tiles - first);
#pragma omp for schedule(static)
    for (ptrdiff_t t = 0; t < count; ++t)
      read_tile(in, Tile(in, first + t), source + t * in.channels, in_stride);
#pragma omp for schedule(static)
    for (ptrdiff_t job = 0; job < POINTS * panels; ++job)
      multiply_tiles(source + job / panels * in_stride, count, in.channels,
                     weights + job * in.channels * PANEL,
                     result + job / panels * out_stride + job % panels * PANEL, out.channels);
#pragma omp for schedule(static) nowait
    for (ptrdiff_t t = 0; t < count; ++t)
      write_tile(out, Tile(out, first + t), result + t * out.channels, out_stride, bias);
  }
}

}  // namespace robfast
