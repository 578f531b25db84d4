#include "step.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "philox.h"
#include "simd.h"

namespace robfast {
namespace {

// Sums run in a fixed number of lanes, so that every instruction set adds in the same order.
constexpr int LANES = 16;
// A row is swept in blocks that stay in the first-level cache between a command's operations.
constexpr int BLOCK = 512;

INLINE void copy(float* to, const float* from, size_t n) { std::memcpy(to, from, n * sizeof *to); }

struct Interval {
  float low, high;
  INLINE float clip(float x) const { return smaller(larger(x, low), high); }
};

// The ball's part of the pixel range, with its ends rounded towards the centre. Of the two
// subtractions in each test one is exact; adding |x| * NUDGE gives the next float after x.
INLINE Interval feasible(float centre, float radius, Interval range) {
  constexpr float NUDGE = 0x1.000002p-24f;
  const float low = centre - radius, high = centre + radius;
  const bool under = (centre - low > radius) | (low + radius < centre);
  const bool over = (high - centre > radius) | (high - radius > centre);
  return {larger(low + (under ? std::fabs(low) * NUDGE : 0.0f), range.low),
          smaller(high - (over ? std::fabs(high) * NUDGE : 0.0f), range.high)};
}

struct Sum {
  float lane[LANES] = {};

  INLINE void add_products(const float* a, const float* b, int n) {
    int i = 0;
    for (; i + LANES <= n; i += LANES)
#pragma omp simd
      for (int k = 0; k < LANES; ++k) lane[k] += a[i + k] * b[i + k];
    for (int k = 0; i + k < n; ++k) lane[k] += a[i + k] * b[i + k];
  }

  INLINE float total() const {
    float sum = 0;
    for (float value : lane) sum += value;
    return sum;
  }
};

// One command at work on its slot. Offsets `at` are multiples of BLOCK, and n is at most BLOCK.
struct Row {
  const Command c;
  float* const state;
  const size_t plane_stride, length;
  const float* const gradient;
  const uint64_t seed;

  INLINE float* plane(Plane p, size_t at, int shelf = 0) const {
    const size_t index = p == Plane::CLEAN || p == Plane::SHELF ? c.seat : c.slot;
    const size_t shelf_stride = c.seats ? c.seats * length : plane_stride;
    return state + size_t(p) * plane_stride + shelf * shelf_stride + index * length + at;
  }
  INLINE int block_length(size_t at) const { return int(std::min<size_t>(BLOCK, length - at)); }
  INLINE Interval range() const { return {c.low, c.high}; }

  INLINE void fill_noise(float* noise, size_t at, int n) const {
    const uint32_t first = uint32_t(at / 4);
    for (int i = 0; i < (n + 3) / 4; ++i) {
      const Words w =
          philox(seed, {first + i, uint32_t(c.step), uint32_t(c.run), uint32_t(c.sample)});
      noise[4 * i] = uniform(w.a);
      noise[4 * i + 1] = uniform(w.b);
      noise[4 * i + 2] = uniform(w.c);
      noise[4 * i + 3] = uniform(w.d);
    }
  }

  INLINE float largest_noise() const {
    float noise[BLOCK], peak = 0x1p-23f;
    for (size_t at = 0; at < length; at += BLOCK) {
      const int n = block_length(at);
      fill_noise(noise, at, n);
#pragma omp simd reduction(max : peak)
      for (int i = 0; i < n; ++i) peak = larger(peak, std::fabs(noise[i]));
    }
    return peak;
  }

  // g is the gradient, h the last gradient, s the last direction, and u = h - g.
  INLINE float beta(float& cosine) const {
    const Rule rule = Rule(c.rule);
    Sum sum_gg, sum_hh, sum_gu, sum_su, sum_uu, sum_gs, sum_sh;
    for (size_t at = 0; at < length; at += BLOCK) {
      const int n = block_length(at);
      const float *g = gradient + at, *h = plane(Plane::GRADIENT, at);
      const float* s = plane(Plane::DIRECTION, at);
      float u[BLOCK];
      for (int i = 0; i < n; ++i) u[i] = h[i] - g[i];
      sum_gg.add_products(g, g, n);
      sum_hh.add_products(h, h, n);
      sum_gu.add_products(g, u, n);
      if (rule != Rule::MOMENTUM) sum_su.add_products(s, u, n);
      if (rule == Rule::HZ) sum_uu.add_products(u, u, n);
      if (rule == Rule::HZ || rule == Rule::DL) sum_gs.add_products(g, s, n);
      if (rule == Rule::LS) sum_sh.add_products(s, h, n);
    }
    const float gg = sum_gg.total(), hh = sum_hh.total(), gu = sum_gu.total();
    const float su = sum_su.total(), gs = sum_gs.total();
    cosine = (gg + gu) / (std::sqrt(gg) * std::sqrt(hh));
    if (!std::isfinite(cosine)) cosine = 0;
    float value = 1;
    switch (rule) {
      case Rule::HS: value = -gu / su; break;
      case Rule::FR: value = gg / hh; break;
      case Rule::PR: value = -gu / hh; break;
      case Rule::DY: value = gg / su; break;
      case Rule::HZ: value = -(gu - 2 * sum_uu.total() * (gs / su)) / su; break;
      case Rule::DL: value = -(gu - gs) / su; break;
      case Rule::LS: value = -gu / sum_sh.total(); break;
      default: break;
    }
    value *= c.beta_scale;
    return std::isfinite(value) ? larger(value, c.beta_floor) : 0.0f;
  }

  INLINE void ascend(size_t at, int n, float beta, Sum& gain) const {
    const float *clean = plane(Plane::CLEAN, at), *g = gradient + at;
    float *point = plane(Plane::POINT, at), *trail = plane(Plane::TRAIL, at);
    const float* x = point;
    float s[BLOCK], next[BLOCK], moved[BLOCK];

    if (beta == 0) {  // 0 * infinity must not spoil the direction
      for (int i = 0; i < n; ++i) s[i] = g[i] == g[i] ? g[i] : 0.0f;
    } else {
      const float* last = plane(Plane::DIRECTION, at);
      for (int i = 0; i < n; ++i) {
        const float sum = g[i] + beta * last[i];
        s[i] = sum == sum ? sum : 0.0f;
      }
    }
    if (c.has(Flag::SNAPSHOT)) {
      copy(plane(Plane::BEST_GRADIENT, at), g, n);
      copy(plane(Plane::BEST_DIRECTION, at), s, n);
    }
    if (c.has(Flag::RESTORE)) {
      x = plane(Plane::SHELF, at, c.shelf);
      g = plane(Plane::BEST_GRADIENT, at);
      copy(s, plane(Plane::BEST_DIRECTION, at), n);
    }
    if (c.has(Flag::REMEMBER)) {
      copy(plane(Plane::GRADIENT, at), g, n);
      copy(plane(Plane::DIRECTION, at), s, n);
    }

    for (int i = 0; i < n; ++i) {
      const float stride = (s[i] > 0 ? c.size : 0.0f) - (s[i] < 0 ? c.size : 0.0f);
      next[i] = feasible(clean[i], c.radius, range()).clip(x[i] + stride);
    }
    if (c.inertia != 0)
      for (int i = 0; i < n; ++i) {
        const float blend =
            x[i] + (1 - c.inertia) * (next[i] - x[i]) + c.inertia * (x[i] - trail[i]);
        next[i] = feasible(clean[i], c.radius, range()).clip(blend);
      }
    if (c.noise != 0) {
      float noise[BLOCK];
      fill_noise(noise, at, n);
      for (int i = 0; i < n; ++i) {
        const float inner = feasible(clean[i], c.radius - c.shrink, range()).clip(next[i]);
        next[i] = feasible(clean[i], c.radius, range()).clip(inner + c.noise * noise[i]);
      }
    }

    for (int i = 0; i < n; ++i) moved[i] = next[i] - x[i];
    gain.add_products(g, moved, n);
    if (c.has(Flag::TRAIL)) copy(trail, x, n);
    copy(point, next, n);
  }

  INLINE void start(size_t at, int n, float peak) const {
    const float* clean = plane(Plane::CLEAN, at);
    float* point = plane(Plane::POINT, at);
    float noise[BLOCK] = {};
    switch (Move(c.move)) {
      case Move::CLEAN: copy(point, clean, n); return;
      case Move::SHELF: copy(point, plane(Plane::SHELF, at, c.origin), n); return;
      case Move::BOX: fill_noise(noise, at, n); [[fallthrough]];
      case Move::CENTRE:
        for (int i = 0; i < n; ++i) {
          const Interval box = feasible(clean[i], c.eps, range());
          point[i] = box.clip(0.5f * (box.low + box.high) + 0.5f * (box.high - box.low) * noise[i]);
        }
        return;
      default:
        fill_noise(noise, at, n);
        for (int i = 0; i < n; ++i)
          point[i] = feasible(clean[i], c.eps, range()).clip(clean[i] + c.eps / peak * noise[i]);
    }
  }

  // The end of the pixel's feasible range that the sign of the noise picks.
  INLINE float extreme(size_t at, float noise) const {
    const Interval box = feasible(*plane(Plane::CLEAN, at), c.eps, range());
    return noise < 0 ? box.low : box.high;
  }

  INLINE float noise_at(size_t index) const {
    float group[4];
    fill_noise(group, index / 4 * 4, 4);
    return group[index % 4];
  }

  INLINE void paint_stripes() const {
    const size_t width = c.width, area = c.height * width;
    for (size_t column = 0; column < length / c.height; ++column) {
      const float noise = noise_at(column);
      const size_t first = column / width * area + column % width;
      for (size_t at = first; at < first + area; at += width)
        *plane(Plane::POINT, at) = extreme(at, noise);
    }
  }

  INLINE void propose_square() const {
    float *point = plane(Plane::POINT, 0), *probe = plane(Plane::PROBE, 0);
    if (c.has(Flag::ACCEPT)) copy(point, probe, length);
    else copy(probe, point, length);
    const size_t width = c.width, area = c.height * width;
    for (size_t channel = 0; channel < length / area; ++channel) {
      const float noise = noise_at(channel);
      for (int y = c.top; y < c.bottom; ++y)
        for (int x = c.left; x < c.right; ++x) {
          const size_t at = channel * area + y * width + x;
          probe[at] = extreme(at, noise);
        }
    }
  }

  INLINE void write_probe(size_t at, int n) const {
    const float *clean = plane(Plane::CLEAN, at), *point = plane(Plane::POINT, at);
    float* probe = plane(Plane::PROBE, at);
    for (int i = 0; i < n; ++i) probe[i] = feasible(clean[i], c.eps, range()).clip(point[i]);
  }
};

ROBFAST_CLONES void execute(const Row row, float* stats) {
  const Command& c = row.c;
  const Move move = Move(c.move);
  float beta = 0, cosine = 0;
  if (move == Move::ASCEND && Rule(c.rule) != Rule::PLAIN) beta = row.beta(cosine);
  const float peak = move == Move::SURFACE ? row.largest_noise() : 1.0f;
  const float* judged = row.plane(c.has(Flag::FROM_PROBE) ? Plane::PROBE : Plane::POINT, 0);
  if (c.has(Flag::KEEP)) copy(row.plane(Plane::FOUND, 0), judged, row.length);
  if (c.has(Flag::SAVE)) copy(row.plane(Plane::SHELF, 0, c.shelf), judged, row.length);
  if (move == Move::STRIPES) row.paint_stripes();
  Sum gain;
  if (move == Move::SQUARE) row.propose_square();
  else
    for (size_t at = 0; at < row.length; at += BLOCK) {
      const int n = row.block_length(at);
      if (move == Move::ASCEND) row.ascend(at, n, beta, gain);
      else if (move != Move::STAY && move != Move::STRIPES) row.start(at, n, peak);
      if (c.has(Flag::PROBE)) row.write_probe(at, n);
    }
  stats[int(Stat::BETA)] = beta;
  stats[int(Stat::GAIN)] = gain.total();
  stats[int(Stat::COSINE)] = cosine;
}

}  // namespace

void step(float* state, const float* gradient, const Command* commands, size_t count,
          Extent extent, uint64_t seed, [[maybe_unused]] int threads, float* stats) {
  const size_t length = extent.length;
#pragma omp parallel for schedule(guided) num_threads(threads) \
    if (count > 1 && count * length >= THREADED_ELEMENTS)
  for (size_t i = 0; i < count; ++i) {
    const Command& c = commands[i];
    const float* row = Move(c.move) == Move::ASCEND ? gradient + c.row * length : nullptr;
    execute({c, state, extent.slots * length, length, row, seed},
            stats + i * size_t(Stat::COUNT));
  }
}

}  // namespace robfast
