#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "network.h"
#include "../step/step.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace robfast {
namespace {

using Batch = nb::ndarray<float, nb::ndim<4>, nb::device::cpu>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Run = void (*)(const Network&, const Pass&);
// As `Filter` in kernels/cpu/filters.py.
using GivenFilter = std::tuple<Floats, Floats, std::array<int, 5>, bool>;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the layers' sizes do not fit together");
}

// Those that this CPU has, widest last.
std::vector<Run> instruction_sets() {
  std::vector<Run> sets{baseline::run};
#ifdef ROBFAST_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(avx2::run);
  if (__builtin_cpu_supports("avx512f")) sets.push_back(avx512::run);
#endif
  return sets;
}

Images images_of(const Batch& b) {
  const auto size = [&](int axis) { return ptrdiff_t(b.shape(axis)); };
  const Shape shape{size(1), size(2), size(3)};
  return {shape, b.data(), size(0), b.stride(0), b.stride(1), b.stride(2), b.stride(3)};
}

const int64_t* below(const std::optional<Rows>& rows, size_t end) {
  for (size_t i = 0; rows && i < rows->size(); ++i) require(size_t((*rows)(i)) < end);
  return rows ? rows->data() : nullptr;
}

Window window_of(std::array<int, 5> w) { return {w[0], w[1], w[2], w[3], w[4]}; }

Filter filter_of(const GivenFilter& given) {
  const auto& [weights, bias, window, is_winograd] = given;
  return {weights.data(), bias.data(), window_of(window), is_winograd, weights.size(), bias.size()};
}

void check_end(const Images& given, Shape shape, const Filter& filter) {
  require(given.channels == shape.channels && given.height == shape.height);
  require(given.width == shape.width && (!filter.is_winograd || given.channel_stride == 1));
}

void run(const Network& network, const Pass& pass, int instruction_set) {
  static const std::vector<Run> sets = instruction_sets();
  require(pass.threads > 0 && pass.threads <= MOST_THREADS);
  require(pass.from.count == pass.to.count && pass.from.count > 0);
  const Layer& last = network.layers.back();
  check_end(pass.is_backward ? pass.from : pass.to, last.out, last.forth);
  for (const Layer& layer : network.layers)
    if (layer.source == IMAGE)
      check_end(pass.is_backward ? pass.to : pass.from, layer.in, layer.forth);
  const Run chosen = instruction_set < 0 ? sets.back() : sets.at(instruction_set);
  nb::gil_scoped_release unlocked;
  chosen(network, pass);
}

// A layer, with the arrays that it points into.
struct OwnedLayer {
  Layer layer;
  std::vector<Floats> arrays;

  const float* keep(const std::optional<Floats>& array, ptrdiff_t size) {
    if (!array) return nullptr;
    require(array->size() == size_t(size));
    return arrays.emplace_back(*array).data();
  }

  Filter keep(const GivenFilter& filter) {
    arrays.insert(arrays.end(), {std::get<0>(filter), std::get<1>(filter)});
    return filter_of(filter);
  }
};

struct OwnedNetwork {
  std::vector<OwnedLayer> owners;
  Network network;
};

void make_layer(OwnedLayer* place, Operation operation, int source, int addend,
                std::array<int, 3> in, std::array<int, 3> out, std::array<int, 5> window,
                std::optional<std::array<GivenFilter, 2>> filters, std::optional<Floats> scale,
                std::optional<Floats> shift, Activation activation,
                std::tuple<float, float, float, bool> ramp, std::optional<Floats> spreads) {
  require(bool(filters) == (operation == Operation::CONVOLVE) && bool(scale) == bool(shift));
  OwnedLayer owned;
  Layer& layer = owned.layer;
  layer = {operation, source, addend, {in[0], in[1], in[2]}, {out[0], out[1], out[2]}};
  layer.forth.window = window_of(window);
  if (filters) layer.forth = owned.keep((*filters)[0]), layer.back = owned.keep((*filters)[1]);
  require(layer.forth.is_winograd == layer.back.is_winograd);
  layer.scale = owned.keep(scale, in[0]), layer.shift = owned.keep(shift, in[0]);
  layer.activation = activation;
  std::tie(layer.ramp.low, layer.ramp.high, layer.ramp.leak, layer.ramp.is_closed) = ramp;
  layer.spreads = owned.keep(spreads, out[0]);
  new (place) OwnedLayer(std::move(owned));
}

void forward(const OwnedNetwork& n, Batch images, std::optional<Rows> rows, Batch outputs,
             std::optional<Floats> widths, std::optional<Floats> saved, int threads, int set) {
  Pass pass{images_of(images), images_of(outputs), false, nullptr, nullptr, threads};
  if (rows) pass.from.rows = below(rows, images.shape(0)), pass.from.count = rows->size();
  if (saved) {
    require(widths && widths->size() == outputs.shape(0));
    require(saved->size() >= outputs.shape(0) * n.network.saved_size);
    pass.widths = widths->data(), pass.saved = saved->data();
  }
  run(n.network, pass, set);
}

void backward(const OwnedNetwork& n, Batch slopes, std::optional<Rows> origins, Batch gradient,
              Floats widths, Floats saved, int threads, int set) {
  const size_t rows = slopes.shape(0), each = n.network.saved_size;
  const size_t kept = each ? saved.size() / each : rows;
  require(widths.size() == rows && (origins ? origins->size() == rows : rows <= kept));
  const Images from = images_of(slopes), to = images_of(gradient);
  run(n.network, {from, to, true, widths.data(), saved.data(), threads, below(origins, kept)}, set);
}

}  // namespace

void bind_network(nb::module_& m) {
  m.attr("PANEL") = PANEL;
  m.attr("LARGEST_MAXIMUM") = LARGEST_MAXIMUM;
  m.attr("IMAGE") = IMAGE;
  m.attr("NOTHING") = NOTHING;
  m.attr("INSTRUCTION_SETS") = instruction_sets().size();
  nb::enum_<Operation>(m, "Operation")
      .value("CONVOLVE", Operation::CONVOLVE)
      .value("COPY", Operation::COPY)
      .value("AVERAGE", Operation::AVERAGE)
      .value("MAXIMUM", Operation::MAXIMUM);
  nb::enum_<Activation>(m, "Activation")
      .value("NONE", Activation::NONE)
      .value("RAMP", Activation::RAMP)
      .value("SIGMOID", Activation::SIGMOID)
      .value("TANH", Activation::TANH)
      .value("SILU", Activation::SILU)
      .value("GELU", Activation::GELU);
  nb::class_<OwnedLayer>(m, "Layer")
      .def("__init__", make_layer, "operation"_a, "source"_a, "addend"_a, "takes"_a, "gives"_a,
           "window"_a, "filters"_a.none(), "scale"_a.none(), "shift"_a.none(), "activation"_a,
           "ramp"_a, "spreads"_a.none());
  nb::class_<OwnedNetwork>(m, "Network")
      .def("__init__",
           [](OwnedNetwork* place, std::vector<OwnedLayer> owners) {
             std::vector<Layer> layers;
             for (const OwnedLayer& owner : owners) layers.push_back(owner.layer);
             Network network(std::move(layers));
             new (place) OwnedNetwork{std::move(owners), std::move(network)};
           })
      .def_prop_ro("saved_size", [](const OwnedNetwork& n) { return n.network.saved_size; })
      .def("forward", forward, "images"_a.noconvert(), "rows"_a.none(), "outputs"_a.noconvert(),
           "widths"_a.none(), "saved"_a.noconvert().none(), "threads"_a, "instruction_set"_a)
      .def("backward", backward, "slopes"_a.noconvert(), "origins"_a.none(),
           "gradient"_a.noconvert(), "widths"_a, "saved"_a.noconvert(), "threads"_a,
           "instruction_set"_a);
  m.def(
      "convolve",
      [](Batch from, Batch to, GivenFilter filter, int threads, int set) {
        const Pass pass{images_of(from), images_of(to), false, nullptr, nullptr, threads};
        Layer layer;
        layer.in = pass.from, layer.out = pass.to, layer.forth = filter_of(filter);
        run(Network({layer}), pass, set);
      },
      "source"_a.noconvert(), "out"_a.noconvert(), "filter"_a, "threads"_a, "instruction_set"_a);
}

}  // namespace robfast
