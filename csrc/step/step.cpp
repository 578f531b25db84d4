#include "step.h"

#include <vector>

#include "row.h"

namespace robfast {
namespace {

// In LINF each pixel moves by itself, so a command takes one sweep after its dot products.
struct LinfRow : Row {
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

  INLINE void ascend(size_t at, int n, float beta, Sum& gain, Sum& slope) const {
    const float* clean = plane(Plane::CLEAN, at);
    float *point = plane(Plane::POINT, at), *trail = plane(Plane::TRAIL, at);
    float s[BLOCK], next[BLOCK], moved[BLOCK];
    const auto [x, g] = direct(at, n, beta, s);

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
    if (c.has(Flag::SLOPE)) {
      for (int i = 0; i < n; ++i) moved[i] = next[i] - clean[i];
      slope.add_products(g, moved, n);
    }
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

  INLINE void sweep(float beta) const {
    const Move move = Move(c.move);
    if (move == Move::SQUARE) return propose_square();
    if (move == Move::STRIPES) paint_stripes();
    const float peak = move == Move::SURFACE ? largest_noise() : 1.0f;
    Sum gain, slope;
    for (size_t at = 0; at < length; at += BLOCK) {
      const int n = block_length(at);
      if (move == Move::ASCEND) ascend(at, n, beta, gain, slope);
      else if (starts_a_run(move) && move != Move::STRIPES) start(at, n, peak);
      if (c.has(Flag::PROBE)) write_probe(at, n);
    }
    stats[column(Stat::GAIN)] = gain.total();
    stats[column(Measure::SLOPE)] = slope.total();
  }
};

ROBFAST_CLONES void execute(const LinfRow row) {
  const Command& c = row.c;
  const Move move = Move(c.move);
  std::fill_n(row.stats, COLUMNS, 0.0f);
  float& beta = row.stats[column(Stat::BETA)];
  if (move == Move::ASCEND && Rule(c.rule) != Rule::PLAIN)
    beta = row.beta(row.stats[column(Stat::COSINE)]);
  const float* judged = row.plane(c.has(Flag::FROM_PROBE) ? Plane::PROBE : Plane::POINT, 0);
  if (c.has(Flag::KEEP)) copy(row.plane(Plane::FOUND, 0), judged, row.length);
  if (c.has(Flag::SAVE)) copy(row.plane(Plane::SHELF, 0, c.shelf), judged, row.length);
  if (move >= Move::LINEARISE) move_to_boundary(row);
  else if (row.norm() == Norm::LINF) row.sweep(beta);
  else move_in_ball(row, beta);
}

float* scratch_for(const Command& c, size_t length) {
  thread_local std::vector<float> rows;
  if (Norm(c.norm) != Norm::LINF || Move(c.move) >= Move::LINEARISE)
    rows.resize(std::max(rows.size(), SCRATCH_ROWS * length));
  return rows.data();
}

}  // namespace

void step(float* state, const float* gradient, const Command* commands, size_t count,
          Extent extent, uint64_t seed, [[maybe_unused]] int threads, float* stats) {
  const size_t length = extent.length;
#pragma omp parallel for schedule(guided) num_threads(threads) \
    if (count > 1 && count * length >= THREADED_ELEMENTS)
  for (size_t i = 0; i < count; ++i) {
    const Command& c = commands[i];
    const float* row = takes_a_gradient(Move(c.move)) ? gradient + c.row * length : nullptr;
    execute({{c, state, extent.slots * length, length, row, seed, scratch_for(c, length),
              stats + i * COLUMNS}});
  }
}

}  // namespace robfast
