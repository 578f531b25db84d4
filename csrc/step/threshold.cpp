#include "threshold.h"

namespace robfast {
namespace {

// A sum this little below the budget ends the search.
constexpr double CLOSE = 1e-5;
constexpr int MOST_SWEEPS = 100;

struct Level {
  float t;
  double cost;
};

// The cost rises with t, from 0 at `bottom`.
template <Fit KIND>
struct Search {
  const float* pull;
  float* room;
  size_t length;
  float budget;

  // In L2_BALL t is the square of the scale, which makes the cost piecewise linear.
  static INLINE float parameter(float t) { return KIND == Fit::L2_BALL ? std::sqrt(t) : t; }

  INLINE float size(size_t i, float t) const {
    const float a = std::fabs(pull[i]), most = room[i];
    if (KIND == Fit::L2_BALL || KIND == Fit::L2_PLANE) return smaller(t * a, most);
    if (KIND == Fit::L1_BALL) return smaller(larger(a + t, 0), most);
    if (KIND == Fit::LINF_PLANE) return a > 0 ? smaller(t, most) : 0.0f;
    return a >= -t ? most : 0.0f;
  }

  INLINE Level at(float t) const {
    return {t, sum_over(length, [*this, p = parameter(t)](size_t i) ALWAYS {
              const float s = size(i, p);
              if (KIND == Fit::L2_BALL) return s * s;
              return KIND == Fit::L1_BALL || KIND == Fit::LARGEST ? s : std::fabs(pull[i]) * s;
            })};
  }

  // The secant's root. A tail of pixels falls off exponentially, so far from it we take logs.
  INLINE float secant(Level a, Level b, bool has_tail) const {
    const double aim = budget * (1 - CLOSE / 2);
    const bool far = has_tail && std::max(a.cost, b.cost) > 1.5 * budget;
    const auto miss = [=](double cost) {
      return far ? std::log((cost + aim / 16) / (aim + aim / 16)) : cost - aim;
    };
    const double from = miss(a.cost), to = miss(b.cost);
    return from == to ? INFINITY
                      : float(std::clamp(b.t + (b.t - a.t) * to / (from - to), -1e38, 1e38));
  }

  INLINE void run(float bottom, float guess, float top) const {
    Level low{bottom, 0}, high{top, INFINITY}, last = low;
    float t = smaller(guess, top);
    for (int sweep = 0; sweep < MOST_SWEEPS; ++sweep) {
      const Level now = at(t);
      (now.cost <= budget ? low : high) = now;
      if (low.t == top || low.cost >= budget * (1 - CLOSE)) {
        const float p = parameter(low.t);
        for (size_t i = 0; i < length; ++i) room[i] = size(i, p);
        return;
      }
      t = secant(last, now, bottom < 0);
      last = now;
      if (high.cost == INFINITY) {
        if (!(low.t < t && t < top)) t = top;
        continue;
      }
      const float least = std::nextafter(low.t, top), most = std::nextafter(high.t, bottom);
      if (least > most) break;
      if (!(low.t <= t && t <= high.t) || (sweep > 6 && sweep % 2))
        t = low.t > 0 ? std::sqrt(low.t) * std::sqrt(high.t) : low.t / 2 + high.t / 2;
      t = std::clamp(t, least, most);
    }
    // No float lies between the two, so the pixels that tie share what is left.
    const float share = float((budget - low.cost) / (high.cost - low.cost));
    const float below = parameter(low.t), above = parameter(high.t);
    for (size_t i = 0; i < length; ++i) {
      const float least = size(i, below);
      room[i] = least + share * (size(i, above) - least);
    }
  }
};

}  // namespace

// Where the cost is concave, the first guess is the root if no pixel ran out of room.
ROBFAST_CLONES void fit(Fit kind, const float* pull, float* room, size_t length, float budget) {
  if (!(budget > 1e-30f)) return void(std::fill_n(room, length, 0.0f));
  const auto guess = [budget](double cost) {
    return float(budget / std::max(cost, 1e-30 * budget));
  };
  const auto squares = [pull](size_t i) ALWAYS { return pull[i] * pull[i]; };
  const auto sizes = [pull](size_t i) ALWAYS { return std::fabs(pull[i]); };
  const auto beyond_peak = [=]() ALWAYS {
    return -1.001f * larger(peak_of(pull, length), LEAST_PEAK);
  };
  switch (kind) {
    case Fit::L2_BALL:
      return Search<Fit::L2_BALL>{pull, room, length, budget}.run(
          0, guess(sum_over(length, squares)), 1);
    case Fit::L2_PLANE:
      return Search<Fit::L2_PLANE>{pull, room, length, budget}.run(
          0, guess(sum_over(length, squares)), 1e30f);
    case Fit::LINF_PLANE:
      return Search<Fit::LINF_PLANE>{pull, room, length, budget}.run(
          0, guess(sum_over(length, sizes)), 1e30f);
    case Fit::L1_BALL: {
      const float bottom = beyond_peak();
      return Search<Fit::L1_BALL>{pull, room, length, budget}.run(bottom, bottom / 4, 0);
    }
    case Fit::LARGEST: {
      const float bottom = beyond_peak();
      return Search<Fit::LARGEST>{pull, room, length, budget}.run(bottom, bottom / 4, -LEAST_PEAK);
    }
    case Fit::L1_PLANE: {
      const float bottom = beyond_peak();
      return Search<Fit::L1_PLANE>{pull, room, length, budget}.run(bottom, bottom / 4, -LEAST_PEAK);
    }
  }
}

}  // namespace robfast
