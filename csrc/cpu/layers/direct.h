// Any convolution, as products of stretches of the padded input with panels of weights.
#pragma once

#include "common.h"

namespace robfast {
namespace {

// Pixels per sweep over a panel of weights.
constexpr int SWEEP = 96;

template <int N>
[[gnu::noinline]] void multiply_pixels(const float* const* inputs, ptrdiff_t count, int rows,
                                       ptrdiff_t row_stride, ptrdiff_t length, const float* weights,
                                       const float* bias, float* out, ptrdiff_t depth, bool adds) {
  const ptrdiff_t panel_stride = rows * length * PANEL;
  for (ptrdiff_t first = 0; first < count; first += PIXELS) {
    const float *from[PIXELS], *w = weights;
    UNROLL for (int p = 0; p < PIXELS; ++p) from[p] = inputs[first + p];
    Sums<N> sums(bias);
    for (int row = 0; row < rows; ++row) {
      ptrdiff_t i = row * row_stride;
      const ptrdiff_t end = i + length;
      const auto add = [&](int k) __attribute__((always_inline)) {
        sums.add([&](int p) { return from[p][i + k]; }, w + k * PANEL, panel_stride);
      };
      for (; i + 4 <= end; i += 4, w += 4 * PANEL) add(0), add(1), add(2), add(3);
      for (; i < end; ++i, w += PANEL) add(0);
    }
    sums.write(out + first * depth, depth, count - first, adds);
  }
}

// Some pixels of a row, in one layout.
struct Pixels {
  float* data;
  ptrdiff_t pixel_stride, channel_stride;
};

INLINE void copy_pixels(Pixels to, Pixels from, ptrdiff_t pixels, ptrdiff_t channels, bool adds,
                        const float* scale = nullptr, const float* shift = nullptr) {
  if (to.channel_stride == 1 && from.channel_stride == 1 && channels % WIDTH == 0 && !scale) {
    for (ptrdiff_t c = 0; c < channels; c += WIDTH)
      for (ptrdiff_t p = 0; p < pixels; ++p)
        store(to.data + p * to.pixel_stride + c, vector_at(from.data + p * from.pixel_stride + c),
              adds);
    return;
  }
  for (ptrdiff_t c = 0; c < channels; ++c) {
    const float factor = scale ? scale[c] : 1, term = scale ? shift[c] : 0;
    float* target = to.data + c * to.channel_stride;
    const float* source = from.data + c * from.channel_stride;
#pragma GCC unroll 4
    for (ptrdiff_t p = 0; p < pixels; ++p, target += to.pixel_stride, source += from.pixel_stride)
      *target = factor * *source + (adds ? *target + term : term);
  }
}

struct Direct {
  Window w;
  Shape padded, computed;  // the input with its margins; the products before they are spread

  Direct(Shape in, Shape out, Window window) : w(window) {
    const auto down = ceil_div(out.height + w.shift, w.spread);
    const auto across = ceil_div(out.width + w.shift, w.spread);
    computed = {round_up(out.channels * w.spread * w.spread, PANEL), down, across};
    padded = {in.channels, (down - 1) * w.stride + w.size, (across - 1) * w.stride + w.size};
  }

  ptrdiff_t workspace(ptrdiff_t images) const { return images * (computed.size() + padded.size()); }

  void pad(const Images& in, const Images& to, const Layer* scaled, Team team) const {
    const ptrdiff_t used = lesser(in.width, padded.width - w.padding);
    const auto [first, end] = team.share(in.count * padded.height);
    std::memset(to.data + first * to.row_stride, 0, (end - first) * to.row_stride * sizeof(float));
    for (ptrdiff_t i = first, image = i / padded.height, y = i % padded.height; i < end; ++i) {
      if (y >= w.padding && y - w.padding < in.height)
        copy_pixels({pixel_at(to, image, y, w.padding), in.channels, 1},
                    {pixel_at(in, image, y - w.padding, 0), in.pixel_stride, in.channel_stride},
                    used, in.channels, false, scaled ? scaled->scale : nullptr,
                    scaled ? scaled->shift : nullptr);
      if (++y == padded.height) y = 0, ++image;
    }
  }

  void multiply(const Images& in, float* out, const Filter& filter, bool adds, Team team) const {
    const ptrdiff_t area = computed.height * computed.width, pixels = in.count * area;
    const ptrdiff_t depth = computed.channels, groups = ceil_div(depth / PANEL, PANELS);
    const ptrdiff_t length = w.size * in.channels;
    const float* inputs[SWEEP];
    const auto [first_job, end] = team.share(ceil_div(pixels, SWEEP) * groups);
    for (ptrdiff_t job = first_job; job < end; ++job) {
      const ptrdiff_t first = job / groups * SWEEP, count = lesser(SWEEP, pixels - first);
      if (job == first_job || job % groups == 0) {
        ptrdiff_t image = first / area, y = first % area / computed.width;
        for (ptrdiff_t p = 0, x = first % computed.width; p < round_up(count, PIXELS); ++p) {
          inputs[p] = p < count ? pixel_at(in, image, y * w.stride, x * w.stride) : inputs[0];
          if (++x == computed.width) x = 0, ++y;
          if (y == computed.height) y = 0, ++image;
        }
      }
      with_group(depth / PANEL, job % groups, [&](auto n, ptrdiff_t panel) {
        multiply_pixels<n.value>(inputs, count, w.size, in.row_stride, length,
                                 filter.weights + panel * w.size * length * PANEL,
                                 filter.bias + panel * PANEL, out + first * depth + panel * PANEL,
                                 depth, adds);
      });
    }
  }

  void spread(const Images& result, const Images& out, bool adds, Team team) const {
    const auto [first, end] = team.share(out.count * out.height);
    for (int x = 0; x < lesser(w.spread, out.width); ++x) {
      const int column = (x + w.shift) / w.spread, across = (x + w.shift) % w.spread;
      const ptrdiff_t count = ceil_div(out.width - x, w.spread);
      for (ptrdiff_t i = first, image = i / out.height, y = i % out.height; i < end; ++i) {
        const int row = int(y + w.shift) / w.spread, down = int(y + w.shift) % w.spread;
        float* from =
            pixel_at(result, image, row, column) + (down * w.spread + across) * out.channels;
        copy_pixels({pixel_at(out, image, y, x), out.pixel_stride * w.spread, out.channel_stride},
                    {from, result.channels, 1}, count, out.channels, adds);
        if (++y == out.height) y = 0, ++image;
      }
    }
  }

  // `scaled` is the layer whose scale and shift the input takes, if any.
  void run(Images in, const Images& out, const Filter& filter, const Layer* scaled, bool adds,
           float* space, Team team) const {
    const Images result = channels_last(space, in.count, computed);
    const bool fits = w.padding == 0 && padded.height <= in.height && padded.width <= in.width;
    if (!fits || scaled || !is_channels_last(in)) {
      const Images source = channels_last(space + in.count * computed.size(), in.count, padded);
      pad(in, source, scaled, team);
      team.wait();
      in = source;
    }
    if (w.spread == 1 && out.channels == computed.channels && is_channels_last(out))
      return multiply(in, out.data, filter, adds, team);
    multiply(in, result.data, filter, false, team);
    team.wait();
    spread(result, out, adds, team);
  }
};

}  // namespace
}  // namespace robfast
