// The moves in L2 and L1. Each makes a change from the clean image, and projects it.
#include <cstdlib>

#include "row.h"
#include "threshold.h"

namespace robfast {
namespace {

// The ball is this much smaller, which is more than any back end's sums can err.
constexpr float INSIDE = 1 - 0x1p-18f;

// Writes the nearest point to clean + change in the ball and the pixel range. It may be in place.
ROBFAST_CLONES void project(const Row& row, const float* change, float radius, float* point) {
  constexpr float NUDGE = 0x1.000002p-24f;
  const float* clean = row.plane(Plane::CLEAN, 0);
  const Interval range = row.range();
  const size_t length = row.length;
  float* size = row.scratch;
  for (size_t i = 0; i < length; ++i)
    size[i] = change[i] > 0 ? range.high - clean[i] : clean[i] - range.low;
  radius *= INSIDE;
  if (row.norm() == Norm::L2) fit(Fit::L2_BALL, change, size, length, radius * radius);
  else fit(Fit::L1_BALL, change, size, length, radius);
#pragma omp simd
  for (size_t i = 0; i < length; ++i) {  // `feasible`'s upper end, mirrored for a move down
    const float sign = std::copysign(1.0f, change[i]), centre = sign * clean[i],
                end = centre + size[i];
    const bool over = (end - centre > size[i]) | (end - size[i] > centre);
    point[i] = range.clip(sign * (end - (over ? std::fabs(end) * NUDGE : 0.0f)));
  }
}

struct Window {
  int top, left, rows, columns;
};

struct BallRow : Row {
  const float* const clean = plane(Plane::CLEAN, 0);
  float *const point = plane(Plane::POINT, 0), *const probe = plane(Plane::PROBE, 0);
  float *const change = scratch + length, *const other = scratch + 2 * length;
  const bool is_l2 = norm() == Norm::L2;

  INLINE float mass(float x) const { return is_l2 ? x * x : std::fabs(x); }
  INLINE float length_of(double mass) const {
    return larger(float(is_l2 ? std::sqrt(mass) : mass), 1e-12f);
  }
  INLINE float norm_of(const float* row) const {
    if (is_l2)
      return length_of(sum_over(length, [row](size_t i) ALWAYS { return row[i] * row[i]; }));
    return length_of(sum_over(length, [row](size_t i) ALWAYS { return std::fabs(row[i]); }));
  }
  INLINE float support_of(const float* x) const {
    return float(
        sum_over(length, [x, clean = clean](size_t i) ALWAYS { return float(x[i] != clean[i]); }));
  }
  INLINE void take_change(const float* x) const {
    for (size_t i = 0; i < length; ++i) change[i] = x[i] - clean[i];
  }

  // In L2, of about this length. In L1, a few pixels get up to this much, and most next to nothing.
  INLINE void add_noise(float size) const {
    const float scale = is_l2 ? size * std::sqrt(3.0f / float(length)) : size;
    float noise[BLOCK];
    for (size_t at = 0; at < length; at += BLOCK) {
      const int n = block_length(at);
      fill_noise(noise, at, n);
      for (int i = 0; i < n; ++i) {
        const float u = noise[i], cube = u * u * u;
        change[at + i] += scale * (is_l2 ? u : cube * cube * cube);
      }
    }
  }

  // Turns the direction s into a move of size 1, once it is multiplied by what this returns.
  INLINE float normalise(float* s, const float* x) const {
    if (!is_l2 && c.has(Flag::SPARSE)) {
      const float count = c.support ? float(c.support) : std::ceil(support_of(x) / 1.5f);
      std::fill_n(change, length, 1.0f);
      fit(Fit::LARGEST, s, change, length, larger(count, 1));
      for (size_t i = 0; i < length; ++i) s[i] = std::copysign(change[i], s[i]);
      return 1 / norm_of(s);
    }
    const float scale = 1 / larger(peak_of(s, length), LEAST_PEAK);
    for (size_t i = 0; i < length; ++i) s[i] *= scale;
    return is_l2 ? 1 / norm_of(s) : 1;
  }

  INLINE void ascend(float beta) const {
    float *s = other, *next = other, *trail = plane(Plane::TRAIL, 0);
    const auto [x, g] = direct(0, block_length(0), beta, s);
    for (size_t at = BLOCK; at < length; at += BLOCK) direct(at, block_length(at), beta, s + at);
    for (size_t i = 0; i < length; ++i) s[i] = smaller(larger(s[i], -LARGEST_PULL), LARGEST_PULL);
    const float stride = c.size * normalise(s, x), inertia = c.inertia;
    for (size_t i = 0; i < length; ++i) change[i] = x[i] - clean[i] + stride * s[i];
    project(*this, change, c.radius, next);
    if (inertia != 0) {
      for (size_t i = 0; i < length; ++i)
        change[i] =
            x[i] + (1 - inertia) * (next[i] - x[i]) + inertia * (x[i] - trail[i]) - clean[i];
      project(*this, change, c.radius, next);
    }
    if (c.noise != 0) {
      if (c.shrink != 0) {
        take_change(next);
        project(*this, change, c.radius - c.shrink, next);
      }
      take_change(next);
      add_noise(c.noise);
      project(*this, change, c.radius, next);
    }
    const auto rise_from = [next, g = g, this](const float* from) ALWAYS {
      return float(sum_over(length, [=](size_t i) ALWAYS { return g[i] * (next[i] - from[i]); }));
    };
    stats[column(Stat::GAIN)] = rise_from(x);
    if (c.has(Flag::SLOPE)) stats[column(Measure::SLOPE)] = rise_from(clean);
    if (c.has(Flag::SPARSE)) stats[column(Measure::SUPPORT)] = support_of(next);
    if (c.has(Flag::TRAIL)) copy(trail, x, length);
    copy(point, next, length);
  }

  // Square's pattern at a place in a window: two lobes of opposite sign, each peaked in its middle.
  INLINE float lobes(int y, int x, int rows, int columns) const {
    if (c.has(Flag::TURN)) std::swap(y, x), std::swap(rows, columns);
    const bool is_upper = y < rows / 2;
    const int high = is_upper ? rows / 2 : rows - rows / 2, down = is_upper ? y : y - rows / 2;
    const int ring = std::max(std::abs(down - high / 2), std::abs(x - columns / 2));
    const auto falloff = [this](int ring) {
      const float r = float(ring) + 0.6f;
      return 1 / (is_l2 ? r : r * r * r);
    };
    const float value = falloff(ring) - falloff(std::max(high, columns) / 2 + 1);
    return is_upper ? value : -value;
  }

  INLINE size_t channels() const { return length / (size_t(c.height) * c.width); }

  template <typename Visit>
  INLINE void each_pixel(Window w, Visit visit) const {
    const int bottom = std::min(w.top + w.rows, c.height),
              right = std::min(w.left + w.columns, c.width);
    for (size_t channel = 0; channel < channels(); ++channel) {
      const float sign = noise_at(channel) < 0 ? -1 : 1;
      for (int y = w.top; y < bottom; ++y)
        for (int x = w.left; x < right; ++x)
          visit((channel * c.height + y) * c.width + x, y, x, sign);
    }
  }

  INLINE void paint_tiles() const {
    const int side = std::max(std::max(c.height, c.width) / 5, 1);
    each_pixel({0, 0, c.height, c.width}, [&](size_t at, int y, int x, float) ALWAYS {
      const size_t corner = at - size_t(y % side) * c.width - x % side;
      change[at] = lobes(y % side, x % side, side, side) * (noise_at(corner) < 0 ? -1 : 1);
    });
    const float scale = c.eps * (is_l2 ? 1 : 4) / norm_of(change);
    for (size_t i = 0; i < length; ++i) change[i] *= scale;
  }

  // The window gets the pattern, with the mass of both windows and the unspent budget.
  INLINE void propose_square() const {
    if (c.has(Flag::ACCEPT)) copy(point, probe, length);
    take_change(point);
    const Window window{c.top, c.left, c.bottom - c.top, c.right - c.left};
    double old = 0, pattern = 0, mixed = 0;
    each_pixel(window, [&](size_t at, int y, int x, float sign) ALWAYS {
      other[at] = sign * lobes(y - c.top, x - c.left, window.rows, window.columns);
      old += mass(change[at]), pattern += mass(other[at]);
    });
    const float by_old = 1 / length_of(old), by_pattern = 1 / length_of(pattern);
    each_pixel(window, [&](size_t at, int, int, float) ALWAYS {
      other[at] = other[at] * by_pattern + change[at] * by_old;
      mixed += mass(other[at]);
      change[at] = 0;
    });
    each_pixel({c.emptied_top, c.emptied_left, window.rows, window.columns},
               [&](size_t at, int, int, float) ALWAYS { change[at] = 0; });
    const float spare = length_of(larger(mass(c.eps) - mass(norm_of(change)), 0));
    const float scale = spare * (is_l2 ? 1 : float(channels())) / length_of(mixed);
    each_pixel(window, [&](size_t at, int, int, float) ALWAYS { change[at] = scale * other[at]; });
    project(*this, change, c.eps, probe);
  }

  INLINE void start(Move move) const {
    if (move == Move::CLEAN || move == Move::CENTRE) return copy(point, clean, length);
    if (move == Move::SHELF) take_change(plane(Plane::SHELF, 0, c.origin));
    else if (move == Move::STRIPES) paint_tiles();
    else {
      std::fill_n(change, length, 0.0f);
      add_noise(is_l2 ? c.eps : 3 * (c.high - c.low));
    }
    project(*this, change, c.eps, point);
  }
};

}  // namespace

ROBFAST_CLONES void move_in_ball(const Row& shared, float beta) {
  const BallRow row{shared};
  const Command& c = row.c;
  const Move move = Move(c.move);
  if (move == Move::SQUARE) return row.propose_square();
  if (move == Move::ASCEND) row.ascend(beta);
  else if (starts_a_run(move)) row.start(move);
  if (!c.has(Flag::PROBE)) return;
  if (starts_a_run(move) || (move == Move::ASCEND && c.radius <= c.eps))
    return copy(row.probe, row.point, row.length);
  row.take_change(row.point);
  project(row, row.change, c.eps, row.probe);
}

}  // namespace robfast
