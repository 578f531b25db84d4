// A layer's residual sum, activation and slope, in one sweep each way.
#pragma once

#include "common.h"

namespace robfast {
namespace {

constexpr float STEEPEST = 1e30f, REACH = 20;  // as in kernels/activation/slopes.py

// To within 2e-7 of its value, for |x| up to 80.
INLINE Vector exponential(Vector x) {
  constexpr float ROUNDER =
      0x1.8p23f;  // a sum with it has the nearest whole number in its low bits
  const Vector rounded = x * 1.44269504f + ROUNDER, f = x - (rounded - ROUNDER) * 0.69314718f;
  const Vector high = 0.16667636f + f * (0.04189821f + f * 0.00828929f);
  const Vector part = 1 + f * (0.9999997f + f * (0.4999915f + f * high));
  return Vector(Integers(part) + (Integers(rounded) << 23));
}

INLINE Vector sigmoid(Vector x) {
  return 1 / (1 + exponential(at_most(at_least(-x, all(-80)), all(80))));
}

INLINE Vector soft_step(Vector t) {
  return t > -REACH ? 1 / (1 + exponential(at_least(-t, all(-REACH)))) : 0;
}

INLINE Vector steepness(const float* spreads, float width) {
  return spreads ? at_most(1 / (width * vector_at(spreads)), all(STEEPEST)) : all(STEEPEST);
}

struct Sloped {
  Vector value, slope;
};

// Some pixels of one image. `addend` and `slopes` may be null.
struct Stretch {
  float* values;
  const float* addend;
  float* slopes;
  ptrdiff_t pixels, channels;

  // `function_at(c)` gives the activation of the channels from c on.
  template <class Make>
  INLINE void apply(Make function_at) const {
    const ptrdiff_t n = channels, part = 64 * n;  // which stays in cache from channel to channel
    float *const y = values, *const s = slopes;
    const float* const more = addend;
    for (ptrdiff_t first = 0; first < pixels * n; first += part)
      for (ptrdiff_t c = 0, end = lesser(first + part, pixels * n); c < n; c += WIDTH) {
        const auto function = function_at(c);
        for (ptrdiff_t i = first + c; i < end; i += n) {
          const Vector z = more ? vector_at(y + i) + vector_at(more + i) : vector_at(y + i);
          const Sloped out = function(z);
          vector_at(y + i) = out.value;
          if (s) vector_at(s + i) = out.slope;
        }
      }
  }

  template <class Function>
  INLINE void apply_to_all(Function function) const {
    apply([&](ptrdiff_t) { return function; });
  }
};

INLINE void apply_ramp(const Stretch& stretch, const Ramp r, const float* spreads, float width) {
  const bool is_soft = stretch.slopes && spreads && width > 0;
  const bool is_relu = r.low == 0 && r.high == __builtin_inff() && r.leak == 0 && !r.is_closed;
  if (is_relu && !is_soft)
    return stretch.apply_to_all([](Vector z) {
      return Sloped{at_least(z, Vector{}), z > 0 ? all(1) : 0};
    });
  const auto with_spread = [&](auto function) {
    stretch.apply([&](ptrdiff_t c) {
      const Vector steep = steepness(is_soft ? spreads + c : nullptr, width);
      const Vector tie = steep < STEEPEST ? 0 : all(r.is_closed ? REACH : -REACH);
      return [=](Vector z) { return function(z, steep, tie); };
    });
  };
  if (is_relu)
    return with_spread([](Vector z, Vector steep, Vector tie) {
      return Sloped{at_least(z, Vector{}), soft_step(z * steep + tie)};
    });
  with_spread([r](Vector z, Vector steep, Vector tie) {
    const Vector inside = at_most(at_least(z, all(r.low)), all(r.high));
    const Vector slope =
        soft_step((z - r.low) * steep + tie) * soft_step((r.high - z) * steep + tie);
    return Sloped{inside + r.leak * (z - inside), r.leak + (1 - r.leak) * slope};
  });
}

// The normal distribution's tail is from Abramowitz and Stegun, 26.2.17.
INLINE Sloped gelu(Vector z) {
  const Vector density = 0.39894228f * exponential(at_least(-0.5f * z * z, all(-80)));
  const Vector t = 1 / (1 + 0.2316419f * at_least(z, -z));
  const Vector high = 1.78147794f + t * (-1.82125598f + t * 1.33027443f);
  const Vector tail = density * t * (0.31938153f + t * (-0.35656378f + t * high));
  const Vector below = z > 0 ? 1 - tail : tail;
  return {z * below, below + z * density};
}

[[gnu::noinline]] void activate(const Layer& layer, const Stretch stretch, float width) {
  switch (layer.activation) {
    case Activation::NONE:
      return stretch.apply_to_all([](Vector z) { return Sloped{z, all(1)}; });
    case Activation::RAMP:
      return apply_ramp(stretch, layer.ramp, layer.spreads, width);
    case Activation::SIGMOID:
      return stretch.apply_to_all([](Vector z) {
        const Vector s = sigmoid(z);
        return Sloped{s, s * (1 - s)};
      });
    case Activation::TANH:
      return stretch.apply_to_all([](Vector z) {
        const Vector s = sigmoid(2 * z);
        return Sloped{2 * s - 1, 4 * s * (1 - s)};
      });
    case Activation::SILU:
      return stretch.apply_to_all([](Vector z) {
        const Vector s = sigmoid(z);
        return Sloped{z * s, s + z * s * (1 - s)};
      });
    case Activation::GELU:
      return stretch.apply_to_all([](Vector z) { return gelu(z); });
  }
}

// Multiplies a gradient by the slopes, and hands it to the addend too. Either may be null.
INLINE void deactivate(float* gradient, const float* slopes, float* addend, bool adds,
                       ptrdiff_t n) {
  for (ptrdiff_t i = 0; i < n; i += WIDTH) {
    if (slopes) vector_at(gradient + i) *= vector_at(slopes + i);
    if (addend) store(addend + i, vector_at(gradient + i), adds);
  }
}

// to (+)= scale · from + shift, for some pixels. Either may be null.
INLINE void copy_scaled(float* to, const float* from, const float* scale, const float* shift,
                        ptrdiff_t channels, bool adds, Range pixels) {
  for (ptrdiff_t p = pixels.first; p < pixels.end; ++p)
    for (ptrdiff_t c = 0, i = p * channels; c < channels; c += WIDTH, i += WIDTH) {
      const Vector x = scale ? vector_at(scale + c) * vector_at(from + i) : vector_at(from + i);
      store(to + i, shift ? x + vector_at(shift + c) : x, adds);
    }
}

}  // namespace
}  // namespace robfast
