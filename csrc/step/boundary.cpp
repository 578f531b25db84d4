// FAB's moves: onto the plane where the linearised loss is 0, and back towards the clean image.
#include "row.h"
#include "threshold.h"

namespace robfast {
namespace {

static_assert(int(Norm::COUNT) == 3, "a new norm needs its length, dual and projection here");

constexpr float LEAST_LOSS = 1e-20f, LEAST_MOVE = 1e-8f;

struct BoundaryRow : Row {
  const float* const clean = plane(Plane::CLEAN, 0);
  float *const point = plane(Plane::POINT, 0), *const normal = plane(Plane::GRADIENT, 0);

  INLINE float norm_of(const float* row, Norm norm) const {
    const float peak = peak_of(row, length), scale = 1 / larger(peak, LEAST_PEAK);
    if (norm == Norm::LINF) return peak;
    if (norm == Norm::L1)
      return float(peak *
                   sum_over(length, [=](size_t i) ALWAYS { return std::fabs(scale * row[i]); }));
    const auto square = [=](size_t i) ALWAYS { return (scale * row[i]) * (scale * row[i]); };
    return float(peak * std::sqrt(sum_over(length, square)));
  }

  // The nearer plane has the longer normal, in the dual norm.
  INLINE void linearise() const {
    const Norm dual = norm() == Norm::LINF ? Norm::L1 : norm() == Norm::L1 ? Norm::LINF : Norm::L2;
    const float scale = -1 / (std::fabs(c.loss) < LEAST_LOSS ? -LEAST_LOSS : c.loss);
    for (size_t i = 0; i < length; ++i) scratch[i] = tamed(scale * gradient[i]);
    if (!c.has(Flag::NEAREST) || norm_of(scratch, dual) > norm_of(normal, dual))
      copy(normal, scratch, length);
  }

  // Writes the shortest move d from x, within the pixel range, with <w, d> = residual.
  INLINE float shortest(const float* x, const float* w, float residual, float* d) const {
    const float way = residual < 0 ? -1 : 1, low = c.low, high = c.high;
    for (size_t i = 0; i < length; ++i) d[i] = way * w[i] > 0 ? high - x[i] : x[i] - low;
    const Fit kinds[] = {Fit::LINF_PLANE, Fit::L2_PLANE, Fit::L1_PLANE};
    fit(kinds[c.norm], w, d, length, std::fabs(residual));
    for (size_t i = 0; i < length; ++i) d[i] = std::copysign(d[i], way * w[i]);
    return larger(norm_of(d, norm()), LEAST_MOVE);
  }

  // `size` is the overshoot, and `inertia` the most that the clean image's move may weigh.
  INLINE void step() const {
    float *w = scratch, *near = w + length, *far = near + length, *change = far + length;
    const float residual = 1 / larger(peak_of(normal, length), LEAST_PEAK), size = c.size;
    for (size_t i = 0; i < length; ++i) w[i] = residual * normal[i];
    const auto rise = [w, x = point, clean = clean](size_t i)
                          ALWAYS { return w[i] * (x[i] - clean[i]); };
    const float risen = float(sum_over(length, rise));
    const float from_point = shortest(point, w, residual, near);
    const float from_clean = shortest(clean, w, residual + risen, far);
    const float weight = smaller(from_point / (from_point + from_clean), c.inertia);
    const Interval pixels = range();
    for (size_t i = 0; i < length; ++i) {
      const float blend =
          (1 - weight) * (point[i] + size * near[i]) + weight * (clean[i] + size * far[i]);
      point[i] = pixels.clip(blend);
      change[i] = point[i] - clean[i];
    }
    copy(plane(Plane::PROBE, 0), point, length);
    stats[column(Stat::GAIN)] = float(sum_over(length, rise)) - risen;
    stats[column(Measure::LENGTH)] = norm_of(change, norm());
  }

  INLINE void shrink() const {
    const Interval pixels = range();
    const float size = c.size;
    for (size_t i = 0; i < length; ++i)
      point[i] = pixels.clip(clean[i] + size * (point[i] - clean[i]));
  }
};

}  // namespace

ROBFAST_CLONES void move_to_boundary(const Row& shared) {
  const BoundaryRow row{shared};
  const Move move = Move(row.c.move);
  if (move == Move::SHRINK) return row.shrink();
  row.linearise();
  if (move == Move::BOUNDARY) row.step();
}

}  // namespace robfast
