// One command and its run slot's rows: what the moves of every norm share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "../command.h"
#include "../philox.h"
#include "../simd.h"

namespace robfast {

// Sums run in a fixed number of lanes, so that every instruction set adds in the same order.
constexpr int LANES = 16;
constexpr int SCRATCH_ROWS = 4;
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

// Offsets `at` are multiples of BLOCK, and n is at most BLOCK.
struct Row {
  const Command c;
  float* const state;
  const size_t plane_stride, length;
  const float* const gradient;
  const uint64_t seed;
  float* const scratch;  // SCRATCH_ROWS rows, unless the move is one of LINF's own
  float* const stats;

  INLINE float* plane(Plane p, size_t at, int shelf = 0) const {
    const size_t index = p == Plane::CLEAN || p == Plane::SHELF ? c.seat : c.slot;
    const size_t shelf_stride = c.seats ? c.seats * length : plane_stride;
    return state + size_t(p) * plane_stride + shelf * shelf_stride + index * length + at;
  }
  INLINE int block_length(size_t at) const { return int(std::min<size_t>(BLOCK, length - at)); }
  INLINE Norm norm() const { return Norm(c.norm); }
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

  INLINE float noise_at(size_t index) const {
    float group[4];
    fill_noise(group, index / 4 * 4, 4);
    return group[index % 4];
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

  struct Origin {
    const float *x, *g;
  };

  // Writes a block of the direction to s. Returns the point to step from, and its gradient.
  INLINE Origin direct(size_t at, int n, float beta, float* s) const {
    const float *x = plane(Plane::POINT, at), *g = gradient + at;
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
    if (c.has(Flag::REMEMBER) || norm() != Norm::LINF) {
      copy(plane(Plane::GRADIENT, at), g, n);
      copy(plane(Plane::DIRECTION, at), s, n);
    }
    return {x, g};
  }
};

// The moves in L2 and L1 (ball.cpp), and FAB's in every norm (boundary.cpp).
void move_in_ball(const Row& row, float beta);
void move_to_boundary(const Row& row);

}  // namespace robfast
