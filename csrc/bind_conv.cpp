#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>

#include "conv.h"
#include "step.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace robfast {
namespace {

using Batch = nb::ndarray<float, nb::ndim<4>, nb::device::cpu>;
using Packed = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

Images images_of(const Batch& b) {
  const auto size = [&](int axis) { return ptrdiff_t(b.shape(axis)); };
  return {b.data(),    size(0),     size(1),     size(2),    size(3),
          b.stride(0), b.stride(1), b.stride(2), b.stride(3)};
}

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the convolution's sizes do not fit together");
}

}  // namespace

void bind_conv(nb::module_& m) {
  m.attr("PANEL") = PANEL;
  m.def(
      "convolve_directly",
      [](Batch from, Batch to, Packed weights, Packed bias, int size, int stride, int padding,
         int spread, int shift, int threads) {
        const Images in = images_of(from), out = images_of(to);
        require(size > 0 && stride > 0 && padding >= 0 && shift >= 0 && shift < spread);
        require(std::max({size, stride, padding, spread}) <= 256 && threads <= MOST_THREADS);
        require(threads > 0 && in.count == out.count && from.size() > 0 && to.size() > 0);
        const size_t depth = (out.channels * spread * spread + PANEL - 1) / PANEL * PANEL;
        require(bias.size() == depth && weights.size() == depth * size * size * in.channels);
        nb::gil_scoped_release unlocked;
        convolve_directly(in, out, weights.data(), bias.data(),
                          {size, stride, padding, spread, shift}, threads);
      },
      "source"_a.noconvert(), "out"_a.noconvert(), "weights"_a.noconvert(), "bias"_a.noconvert(),
      "size"_a, "stride"_a, "padding"_a, "spread"_a, "shift"_a, "threads"_a);
  m.def(
      "convolve_winograd",
      [](Batch from, Batch to, Packed weights, Packed bias, int threads) {
        const Images in = images_of(from), out = images_of(to);
        require(in.count == out.count && in.height == out.height && in.width == out.width);
        require(in.channel_stride == 1 && out.channel_stride == 1 && threads > 0);
        require(threads <= MOST_THREADS && from.size() > 0 && to.size() > 0);
        require(in.channels % PANEL == 0 && out.channels % PANEL == 0);
        require(bias.size() == size_t(out.channels) &&
                weights.size() == size_t(36 * in.channels * out.channels));
        nb::gil_scoped_release unlocked;
        convolve_winograd(in, out, weights.data(), bias.data(), threads);
      },
      "source"_a.noconvert(), "out"_a.noconvert(), "weights"_a.noconvert(), "bias"_a.noconvert(),
      "threads"_a);
}

}  // namespace robfast
