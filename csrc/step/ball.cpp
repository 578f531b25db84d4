// The moves in L2 and L1. Each makes a change from the clean image, and projects it.
#include <cstdlib>

#include "row.h"
#include "threshold.h"

namespace robfast {
namespace {

// The ball is this much smaller, which is more than any back end's sums can err.
constexpr float INSIDE = 1 - 0x1p-18f;

// Writes the nearest point to clean + change in the ball and the pixel range. It may be in place.
// `budget` is what the pixels' masses may add up to.
ROBFAST_CLONES void project_change(const Row& row, Fit ball, const float* change, float budget,
                                   float* point) {
  constexpr float NUDGE = 0x1.000002p-24f;
  const float* clean = row.plane(Plane::CLEAN, 0);
  const Interval range = row.range();
  const size_t length = row.length;
  float* size = row.scratch;
  for (size_t i = 0; i < length; ++i)
    size[i] = change[i] > 0 ? range.high - clean[i] : clean[i] - range.low;
  fit(ball, change, size, length, budget);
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

// What differs between the balls. A norm without a definition here does not compile.
template <Norm>
struct Ball;

template <>
struct Ball<Norm::L2> {
  static constexpr Fit FIT = Fit::L2_BALL;
  static constexpr float TILES_LENGTH = 1;  // before the projection, in units of eps
  static INLINE float mass(float x) { return x * x; }  // a pixel's term in the norm's sum
  static INLINE double length(double mass) { return std::sqrt(mass); }
  // The noise has about the length `size`.
  static INLINE float noise_scale(float size, size_t n) {
    return size * std::sqrt(3.0f / float(n));
  }
  static INLINE float shaped(float uniform) { return uniform; }
  static INLINE float start_noise(const Command& c) { return c.eps; }
  static INLINE float lobe_decay(float distance) { return distance; }
  static INLINE float window_boost(size_t) { return 1; }
};

template <>
struct Ball<Norm::L1> {
  static constexpr Fit FIT = Fit::L1_BALL;
  static constexpr float TILES_LENGTH = 4;
  static INLINE float mass(float x) { return std::fabs(x); }
  static INLINE double length(double mass) { return mass; }
  // A few pixels get up to `size`, and most next to nothing.
  static INLINE float noise_scale(float size, size_t) { return size; }
  static INLINE float shaped(float uniform) {
    const float cube = uniform * uniform * uniform;
    return cube * cube * cube;
  }
  static INLINE float start_noise(const Command& c) { return 3 * (c.high - c.low); }
  static INLINE float lobe_decay(float distance) { return distance * distance * distance; }
  // Square's window overspends the budget, so that the projection makes it sparser.
  static INLINE float window_boost(size_t channels) { return float(channels); }
};

template <Norm NORM>
struct BallRow : Row {
  using B = Ball<NORM>;
  const float* const clean = plane(Plane::CLEAN, 0);
  float *const point = plane(Plane::POINT, 0), *const probe = plane(Plane::PROBE, 0);
  float *const change = scratch + length, *const other = scratch + 2 * length;

  INLINE float mass(float x) const { return B::mass(x); }
  INLINE float length_of(double mass) const {
    return larger(float(B::length(mass)), 1e-12f);
  }
  INLINE float norm_of(const float* row) const {
    return length_of(sum_over(length, [row](size_t i) ALWAYS { return B::mass(row[i]); }));
  }
  INLINE void project(float radius, float* to) const {
    project_change(*this, B::FIT, change, mass(radius * INSIDE), to);
  }
  INLINE float support_of(const float* x) const {
    return float(
        sum_over(length, [x, clean = clean](size_t i) ALWAYS { return float(x[i] != clean[i]); }));
  }
  INLINE void take_change(const float* x) const {
    for (size_t i = 0; i < length; ++i) change[i] = x[i] - clean[i];
  }

  INLINE void add_noise(float size) const {
    const float scale = B::noise_scale(size, length);
    float noise[BLOCK];
    for (size_t at = 0; at < length; at += BLOCK) {
      const int n = block_length(at);
      fill_noise(noise, at, n);
      for (int i = 0; i < n; ++i) change[at + i] += scale * B::shaped(noise[i]);
    }
  }

  // Turns the direction s into a move of size 1, once it is multiplied by what this returns.
  INLINE float normalise(float* s, const float* x) const {
    if (NORM == Norm::L1 && c.has(Flag::SPARSE)) {
      const float count = c.support ? float(c.support) : std::ceil(support_of(x) / 1.5f);
      std::fill_n(change, length, 1.0f);
      fit(Fit::LARGEST, s, change, length, larger(count, 1));
      for (size_t i = 0; i < length; ++i) s[i] = std::copysign(change[i], s[i]);
      return 1 / norm_of(s);
    }
    const float scale = 1 / larger(peak_of(s, length), LEAST_PEAK);
    for (size_t i = 0; i < length; ++i) s[i] *= scale;
    return NORM == Norm::L1 ? 1 : 1 / norm_of(s);  // in L1, `size` is the steepest pixel's move
  }

  INLINE void ascend(float beta) const {
    float *s = other, *next = other, *trail = plane(Plane::TRAIL, 0);
    const auto [x, g] = direct(0, block_length(0), beta, s);
    for (size_t at = BLOCK; at < length; at += BLOCK) direct(at, block_length(at), beta, s + at);
    for (size_t i = 0; i < length; ++i) s[i] = smaller(larger(s[i], -LARGEST_PULL), LARGEST_PULL);
    const float stride = c.size * normalise(s, x), inertia = c.inertia;
    for (size_t i = 0; i < length; ++i) change[i] = x[i] - clean[i] + stride * s[i];
    project(c.radius, next);
    if (inertia != 0) {
      for (size_t i = 0; i < length; ++i)
        change[i] =
            x[i] + (1 - inertia) * (next[i] - x[i]) + inertia * (x[i] - trail[i]) - clean[i];
      project(c.radius, next);
    }
    if (c.noise != 0) {
      if (c.shrink != 0) {
        take_change(next);
        project(c.radius - c.shrink, next);
      }
      take_change(next);
      add_noise(c.noise);
      project(c.radius, next);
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
    const auto falloff = [](int ring) { return 1 / B::lobe_decay(float(ring) + 0.6f); };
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
    const float scale = c.eps * B::TILES_LENGTH / norm_of(change);
    for (size_t i = 0; i < length; ++i) change[i] *= scale;
  }

  // Square's proposal: empties a second window, and spends all the free budget on the first.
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
    const float scale = spare * B::window_boost(channels()) / length_of(mixed);
    each_pixel(window, [&](size_t at, int, int, float) ALWAYS { change[at] = scale * other[at]; });
    project(c.eps, probe);
  }

  INLINE void start(Move move) const {
    if (move == Move::CLEAN || move == Move::CENTRE) return copy(point, clean, length);
    if (move == Move::SHELF) take_change(plane(Plane::SHELF, 0, c.origin));
    else if (move == Move::STRIPES) paint_tiles();
    else {
      std::fill_n(change, length, 0.0f);
      add_noise(B::start_noise(c));
    }
    project(c.eps, point);
  }

  INLINE void execute(float beta) const {
    const Move move = Move(c.move);
    if (move == Move::SQUARE) return propose_square();
    if (move == Move::ASCEND) ascend(beta);
    else if (starts_a_run(move)) start(move);
    if (!c.has(Flag::PROBE)) return;
    if (starts_a_run(move) || (move == Move::ASCEND && c.radius <= c.eps))
      return copy(probe, point, length);
    take_change(point);
    project(c.eps, probe);
  }
};

}  // namespace

// check_commands has refused any number that is not a Norm.
ROBFAST_CLONES void move_in_ball(const Row& row, float beta) {
  static_assert(int(Norm::COUNT) == 3, "a new norm needs its own moves");
  if (row.norm() == Norm::L2) BallRow<Norm::L2>{row}.execute(beta);
  else if (row.norm() == Norm::L1) BallRow<Norm::L1>{row}.execute(beta);
}

}  // namespace robfast
