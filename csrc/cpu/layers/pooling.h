// Average and max pooling of one image. An average counts its padding.
#pragma once

#include "activation.h"

namespace robfast {
namespace {

// Calls work(c, output's offset, each) for every output vector. each(f) calls f(input's offset).
template <class Work>
INLINE void for_windows(const Layer& layer, Work work) {
  const Shape in = layer.in, out = layer.out;
  const Window w = layer.forth.window;
  for (ptrdiff_t row = 0, at = 0; row < out.height; ++row)
    for (ptrdiff_t column = 0; column < out.width; ++column) {
      const ptrdiff_t top = row * w.stride - w.padding, left = column * w.stride - w.padding;
      const Range down{greater(top, 0), lesser(top + w.size, in.height)};
      const Range across{greater(left, 0), lesser(left + w.size, in.width)};
      for (ptrdiff_t c = 0; c < in.channels; c += WIDTH, at += WIDTH)
        work(c, at, [&](auto visit) {
          for (ptrdiff_t y = down.first; y < down.end; ++y)
            for (ptrdiff_t x = across.first; x < across.end; ++x)
              visit((y * in.width + x) * in.channels + c);
        });
    }
}

template <class Each>
INLINE Vector largest(const float* x, Each each) {
  Vector most = all(-__builtin_inff());
  each([&](ptrdiff_t i) { most = at_least(vector_at(x + i), most); });
  return most;
}

INLINE float share_of_window(const Layer& layer) {
  return 1.0f / float(layer.forth.window.size) / float(layer.forth.window.size);
}

void pool(const Layer& layer, const float* x, float* y) {
  const float share = share_of_window(layer);
  if (layer.operation == Operation::MAXIMUM)
    return for_windows(
        layer, [&](ptrdiff_t, ptrdiff_t at, auto each) { vector_at(y + at) = largest(x, each); });
  for_windows(layer, [&](ptrdiff_t, ptrdiff_t at, auto each) {
    Vector sum{}, part{};  // in parts, or a large window's sum would outgrow its terms
    ptrdiff_t terms = 0;
    each([&](ptrdiff_t i) {
      part += vector_at(x + i);
      if (++terms % 512 == 0) sum += part, part = Vector{};
    });
    vector_at(y + at) = share * (sum + part);
  });
}

// Adds to `x_gradient`. A maximum's window shares its gradient as in kernels/activation/slopes.py.
void unpool(const Layer& layer, const float* x, const float* gradient, float* x_gradient,
            float width) {
  const float share = share_of_window(layer);
  if (layer.operation == Operation::AVERAGE)
    return for_windows(layer, [&](ptrdiff_t, ptrdiff_t at, auto each) {
      each([&](ptrdiff_t i) { vector_at(x_gradient + i) += share * vector_at(gradient + at); });
    });
  for_windows(layer, [&](ptrdiff_t c, ptrdiff_t at, auto each) {
    const Vector steep = steepness(layer.spreads ? layer.spreads + c : nullptr, width);
    const Vector most = largest(x, each);
    Vector weights[LARGEST_MAXIMUM * LARGEST_MAXIMUM], total{}, *weight = weights;
    each([&](ptrdiff_t i) { total += * weight++ = soft_step((vector_at(x + i) - most) * steep); });
    const Vector given = vector_at(gradient + at) / total;
    weight = weights;
    each([&](ptrdiff_t i) { vector_at(x_gradient + i) += given * *weight++; });
  });
}

}  // namespace
}  // namespace robfast
