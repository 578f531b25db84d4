// Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016) turns each 6 × 6 tile into 36 independent
// products: a quarter of the multiplications.
#pragma once

#include "common.h"

namespace robfast {
namespace {

constexpr int POINTS = 36;
constexpr ptrdiff_t CACHED_WEIGHTS = 1 << 16;  // more are worth a long sweep of tiles

INLINE void transform_inputs(Vector* v, int s) {
  const Vector a = v[4 * s] - 4.0f * v[2 * s], b = v[3 * s] - 4.0f * v[s];
  const Vector c = v[4 * s] - v[2 * s], e = v[3 * s] - v[s];
  v[0] = 4.0f * v[0] - 5.0f * v[2 * s] + v[4 * s];
  v[5 * s] = 4.0f * v[s] - 5.0f * v[3 * s] + v[5 * s];
  v[s] = a + b, v[2 * s] = a - b, v[3 * s] = c + 2.0f * e, v[4 * s] = c - 2.0f * e;
}

INLINE void transform_outputs(Vector* v, int s) {
  const Vector a = v[s] + v[2 * s], b = v[s] - v[2 * s];
  const Vector c = v[3 * s] + v[4 * s], e = v[3 * s] - v[4 * s];
  v[0] += a + c;
  v[s] = b + 2.0f * e, v[2 * s] = a + 4.0f * c, v[3 * s] = b + 8.0f * e + v[5 * s];
}

// Where a tile's outputs start.
struct Tile {
  ptrdiff_t image, y, x;

  Tile(const Shape& s, ptrdiff_t index) {
    const ptrdiff_t across = ceil_div(s.width, 4), down = ceil_div(s.height, 4);
    image = index / (across * down), y = index / across % down * 4, x = index % across * 4;
  }
  void advance(const Shape& s) {
    if ((x += 4) >= s.width) x = 0, y += 4;
    if (y >= s.height) y = 0, ++image;
  }
};

// A point's tiles lie as [group, panel, PIXELS, PANEL], so that a product needs one pointer.
[[gnu::noinline]] void read_tile(const Images& given, const Tile& tile, int padding, float* to,
                                 ptrdiff_t point_stride) {
  const Images in = given;
  const ptrdiff_t top = tile.y - padding, left = tile.x - padding;
  const float* image = pixel_at(in, tile.image, 0, 0);
  for (ptrdiff_t c = 0; c < in.channels; c += WIDTH) {
    Vector v[POINTS];
    UNROLL for (int y = 0; y < 6; ++y) {
      const bool has_row = size_t(top + y) < size_t(in.height);
      const ptrdiff_t start = (top + y) * in.row_stride + left * in.pixel_stride + c;
      UNROLL for (int x = 0; x < 6; ++x)
        v[6 * y + x] = has_row && size_t(left + x) < size_t(in.width)
                           ? vector_at(image + (start + x * in.pixel_stride))
                           : Vector{};
      transform_inputs(v + 6 * y, 1);
    }
    float* place = to + c / PANEL * PIXELS * PANEL + c % PANEL;
    UNROLL for (int x = 0; x < 6; ++x) {
      transform_inputs(v + x, 6);
      UNROLL for (int y = 0; y < 6; ++y)
        vector_at(place + (6 * y + x) * point_stride) = v[6 * y + x];
    }
  }
}

[[gnu::noinline]] void write_tile(const Images& given, const Tile& tile, const float* from,
                                  ptrdiff_t point_stride, const float* bias, bool adds) {
  const Images out = given;
  const ptrdiff_t rows = out.height - tile.y, columns = out.width - tile.x;
  float* corner = pixel_at(out, tile.image, tile.y, tile.x);
  for (ptrdiff_t c = 0; c < out.channels; c += WIDTH) {
    Vector v[POINTS];
    UNROLL for (int x = 0; x < 6; ++x) {
      UNROLL for (int y = 0; y < 6; ++y)
        v[6 * y + x] = vector_at(from + (6 * y + x) * point_stride + c);
      if (x == 1) v[7] += vector_at(bias + c);  // this point reaches every output once
      transform_outputs(v + x, 6);
    }
    UNROLL for (int y = 0; y < 4; ++y) {
      transform_outputs(v + 6 * y, 1);
      UNROLL for (int x = 0; x < 4; ++x)
        if (y < rows && x < columns)
          store(corner + y * out.row_stride + x * out.pixel_stride + c, v[6 * y + x], adds);
    }
  }
}

template <int N>
INLINE void multiply_tiles(const float* tiles, ptrdiff_t count, ptrdiff_t channels,
                           const float* weights, float* out, ptrdiff_t depth) {
  for (ptrdiff_t first = 0; first < count; first += PIXELS) {
    Sums<N> sums(nullptr);
    for (ptrdiff_t c = 0; c < channels; c += PANEL, tiles += PIXELS * PANEL)
#pragma GCC unroll 4
      for (int k = 0; k < PANEL; ++k)
        sums.add([&](int p) { return tiles[p * PANEL + k]; }, weights + (c + k) * PANEL,
                 channels * PANEL);
    sums.write(out + first * depth, depth, PIXELS, false);
  }
}

struct Winograd {
  ptrdiff_t sweep, in_stride, out_stride;  // tiles per sweep over the weights; floats per point

  Winograd(Shape in, Shape out, Team team) {
    const bool is_light = POINTS * in.channels * out.channels <= CACHED_WEIGHTS && team.size == 1;
    sweep = is_light ? PIXELS : 96;
    // The extra cache line keeps a tile's 36 points out of one cache set.
    in_stride = sweep * in.channels + PANEL, out_stride = sweep * out.channels + PANEL;
  }

  ptrdiff_t workspace() const { return POINTS * (in_stride + out_stride); }

  void run(const Images& in, const Images& out, const Filter& filter, bool adds, float* source,
           Team team) const {
    const ptrdiff_t tiles = in.count * ceil_div(out.height, 4) * ceil_div(out.width, 4);
    const ptrdiff_t panels = out.channels / PANEL, groups = ceil_div(panels, PANELS);
    float* result = source + POINTS * in_stride;
    for (ptrdiff_t first = 0; first < tiles; first += sweep) {
      const ptrdiff_t count = lesser(sweep, tiles - first);
      const Range mine = team.share(count), points = team.share(POINTS);
      const Tile start(out, first + mine.first);
      Tile tile = start;
      for (ptrdiff_t t = mine.first; t < mine.end; ++t, tile.advance(out))
        read_tile(in, tile, filter.window.padding,
                  source + t / PIXELS * PIXELS * in.channels + t % PIXELS * PANEL, in_stride);
      team.wait();
      for (ptrdiff_t group = 0; group < groups; ++group)
        with_group(panels, group, [&](auto n, ptrdiff_t panel) {
          for (ptrdiff_t point = points.first; point < points.end; ++point)
            multiply_tiles<n.value>(source + point * in_stride, count, in.channels,
                                    filter.weights + (point * panels + panel) * in.channels * PANEL,
                                    result + point * out_stride + panel * PANEL, out.channels);
        });
      team.wait();
      tile = start;
      for (ptrdiff_t t = mine.first; t < mine.end; ++t, tile.advance(out))
        write_tile(out, tile, result + t * out.channels, out_stride, filter.bias, adds);
    }
  }
};

}  // namespace
}  // namespace robfast
