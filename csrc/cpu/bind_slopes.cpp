#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <stdexcept>

#include "slopes.h"
#include "../step/step.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace robfast {
namespace {

using Batch = nb::ndarray<float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Numbers = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pair = std::array<int, 2>;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the soft slope's sizes do not fit together");
}

void require_alike(const Batch& a, const Batch& b) {
  for (size_t axis = 0; axis < 4; ++axis) require(a.shape(axis) == b.shape(axis));
}

Spreads spreads_of(const Numbers& widths, const Numbers& scales, const Batch& x, int channel_axis) {
  require(widths.size() == x.shape(0) && scales.size() == x.shape(channel_axis));
  return {widths.data(), scales.data(), ptrdiff_t(widths.size()), ptrdiff_t(scales.size())};
}

}  // namespace

void bind_slopes(nb::module_& m) {
  m.def(
      "sigmoid_slope",
      [](Batch x, Batch slope, Numbers widths, Numbers scales, bool is_closed, int threads) {
        require(threads > 0 && threads <= MOST_THREADS);
        require_alike(x, slope);
        const Spreads spreads = spreads_of(widths, scales, x, 2);
        nb::gil_scoped_release unlocked;
        sigmoid_slope(x.data(), slope.data(), x.shape(1), x.shape(3), spreads, is_closed, threads);
      },
      "x"_a.noconvert(), "slope"_a.noconvert(), "widths"_a, "scales"_a, "is_closed"_a, "threads"_a);
  m.def(
      "share_among_windows",
      [](Batch x, Batch gradient, Batch x_gradient, Numbers widths, Numbers scales, Pair size,
         Pair stride, Pair padding, int threads) {
        require(threads > 0 && threads <= MOST_THREADS);
        require_alike(x, x_gradient);
        const Spreads spreads = spreads_of(widths, scales, x, 3);
        spreads_of(widths, scales, gradient, 3);
        const auto side = [&](int axis) -> Side {
          require(size[axis] > 0 && size[axis] <= 256 && stride[axis] > 0 && padding[axis] >= 0);
          return {ptrdiff_t(x.shape(1 + axis)), ptrdiff_t(gradient.shape(1 + axis)), size[axis],
                  stride[axis], padding[axis]};
        };
        const Side down = side(0), across = side(1);
        nb::gil_scoped_release unlocked;
        share_among_windows(x.data(), gradient.data(), x_gradient.data(), down, across, spreads,
                            threads);
      },
      "x"_a.noconvert(), "gradient"_a.noconvert(), "x_gradient"_a.noconvert(), "widths"_a,
      "scales"_a, "size"_a, "stride"_a, "padding"_a, "threads"_a);
}

}  // namespace robfast
