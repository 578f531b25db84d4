#include "network.h"

#include <algorithm>
#include <stdexcept>

namespace robfast {
namespace {

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the layers' sizes do not fit together");
}

bool is_whole(Shape s) { return s.channels % PANEL == 0; }

void check_window(Window w) {
  require(w.size > 0 && w.stride > 0 && w.padding >= 0 && w.padding < w.size);
  require(w.shift >= 0 && w.shift < w.spread);
}

void check_filter(const Filter& filter, Shape in, Shape out) {
  const Window w = filter.window;
  check_window(w);
  require(std::max({w.size, w.stride, w.spread}) < 1 << 15);  // their squares must fit an int
  const ptrdiff_t depth = (out.channels * w.spread * w.spread + PANEL - 1) / PANEL * PANEL;
  const ptrdiff_t taps = filter.is_winograd ? 36 : w.size * w.size;
  require(filter.bias_count == size_t(depth));
  require(filter.weight_count == size_t(depth * taps * in.channels));
  if (filter.is_winograd)
    require(w.size == 3 && w.stride == 1 && w.spread == 1 && is_whole(in) && is_whole(out));
}

void check_layer(const Layer& layer, bool is_last) {
  const Shape in = layer.in, out = layer.out;
  require(std::min({in.channels, in.height, in.width, out.channels, out.height, out.width}) > 0);
  const bool is_plain = layer.activation == Activation::NONE && layer.addend == NOTHING;
  require(is_last ? is_plain : is_whole(out));
  if (layer.operation == Operation::CONVOLVE) {
    check_filter(layer.forth, in, out);
    if (layer.back.weights) check_filter(layer.back, out, in);
    require(!(layer.scale && layer.forth.is_winograd));
    return;
  }
  require(!is_last && layer.source != IMAGE && in.channels == out.channels);
  if (layer.operation == Operation::COPY) return require(in.size() == out.size());
  check_window(layer.forth.window);
  if (layer.operation == Operation::MAXIMUM)
    require(is_plain && layer.forth.window.size <= LARGEST_MAXIMUM);
}

}  // namespace

Network::Network(std::vector<Layer> given) : layers(std::move(given)) {
  const int count = int(layers.size());
  require(count > 0);
  for (int i = 0; i < count; ++i) {
    Layer& layer = layers[i];
    check_layer(layer, i + 1 == count);
    require(layer.source >= IMAGE && layer.source < i);
    require(layer.addend == NOTHING || (layer.addend >= 0 && layer.addend < i));
    if (layer.source == IMAGE) last_reader = i;
    for (auto [used, size] :
         {std::pair(layer.source, layer.in.size()), std::pair(layer.addend, layer.out.size())})
      if (used >= 0) {
        require(layers[used].out.size() == size);
        layers[used].last_user = i;
      }
    layer.saved = saved_size;
    saved_size += layer.saves();
    weights += layer.forth.weight_count;
    products += layer.forth.weight_count * layer.out.height * layer.out.width;
    largest = std::max({largest, layer.in.size(), layer.out.size()});
  }
  // A gradient is needed over the same layers as its output, so one plan serves both directions.
  std::vector<int> busy_until;
  for (int i = 0; i + 1 < count; ++i) {
    require(layers[i].last_user != NOTHING);
    auto free =
        std::find_if(busy_until.begin(), busy_until.end(), [i](int end) { return end < i; });
    if (free == busy_until.end()) free = busy_until.insert(free, 0);
    *free = layers[i].last_user;
    layers[i].buffer = int(free - busy_until.begin());
  }
  buffers = int(busy_until.size());
}

}  // namespace robfast
