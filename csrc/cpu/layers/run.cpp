// Takes a batch through a network. Compiled once for each instruction set, which ISA names.
#include <sys/mman.h>

#include <cstdlib>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "direct.h"
#include "pooling.h"
#include "winograd.h"

namespace robfast {
namespace {

// Floats in a block's largest layer: of one thread's, which stays in its cache, and of a team's.
constexpr ptrdiff_t LONE_BLOCK = 1 << 17, TEAM_BLOCK = 1 << 22;
constexpr ptrdiff_t HEAVY = 1 << 21;           // weights that are too many for each thread to read
constexpr ptrdiff_t WORTH_A_THREAD = 1 << 22;  // products
constexpr ptrdiff_t HUGE_PAGE = 1 << 21;       // bytes

// Kept between calls: fresh memory costs a page fault for every 4 KB.
struct Memory {
  float* data = nullptr;
  ptrdiff_t size = 0;

  ~Memory() { std::free(data); }
  float* at_least(ptrdiff_t floats) {
    if (floats <= size) return data;
    std::free(data);
    const size_t bytes = round_up(floats * sizeof(float), HUGE_PAGE);
    data = static_cast<float*>(std::aligned_alloc(HUGE_PAGE, bytes));
    size = data ? bytes / sizeof(float) : 0;
    if (!data) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return static_cast<float*>(std::memset(data, 0, bytes));
  }
};

// Tiny slopes produce denormals, which would slow every product that they enter.
struct WithoutDenormals {
#ifdef __SSE__
  const unsigned found = _mm_getcsr();
  WithoutDenormals() { _mm_setcsr(found | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(found); }
#endif
};

Images part_of(Images batch, Range images) {
  if (batch.rows) batch.rows += images.first;
  else batch.data += images.first * batch.image_stride;
  batch.count = images.end - images.first;
  return batch;
}

// Some images on their way through the network.
struct Block {
  const Network& network;
  const Pass& pass;
  Range images;
  Team team;
  float *buffers, *space;
  ptrdiff_t buffer_size;

  ptrdiff_t count() const { return images.end - images.first; }
  float width(ptrdiff_t image) const { return pass.widths ? pass.widths[images.first + image] : 0; }
  // A layer's output, or its gradient.
  float* buffer(int layer) const { return buffers + network.layers[layer].buffer * buffer_size; }

  Images input(const Layer& layer) const {
    if (layer.source == IMAGE) return part_of(pass.is_backward ? pass.to : pass.from, images);
    return channels_last(buffer(layer.source), count(), layer.in);
  }

  Images output(int number) const {
    if (size_t(number) + 1 == network.layers.size())
      return part_of(pass.is_backward ? pass.from : pass.to, images);
    return channels_last(buffer(number), count(), network.layers[number].out);
  }

  float* saved(const Layer& layer, ptrdiff_t image) const {
    if (!pass.saved || layer.saves() == 0) return nullptr;
    const ptrdiff_t row = pass.origins ? pass.origins[images.first + image] : images.first + image;
    return pass.saved + row * network.saved_size + layer.saved;
  }

  // Calls work(image, offset in the block, offset in the image, pixels) for this thread's pixels.
  template <class Work>
  void for_stretches(const Images& out, Work work) const {
    const ptrdiff_t area = out.height * out.width;
    const Range mine = team.share(count() * area);
    for (ptrdiff_t first = mine.first, end; first < mine.end; first = end) {
      end = lesser(mine.end, (first / area + 1) * area);
      work(first / area, first * out.channels, first % area * out.channels, end - first);
    }
    team.wait();
  }

  void convolve(const Images& in, const Images& out, const Filter& filter, const Layer* scaled,
                bool adds) const {
    if (filter.is_winograd) Winograd(in, out, team).run(in, out, filter, adds, space, team);
    else Direct(in, out, filter.window).run(in, out, filter, scaled, adds, space, team);
  }

  void forward(int number) const {
    const Layer& layer = network.layers[number];
    const Images in = input(layer), out = output(number);
    const Range pixels = team.share(count() * out.height * out.width), mine = team.share(count());
    if (layer.operation == Operation::CONVOLVE)
      convolve(in, out, layer.forth, layer.scale ? &layer : nullptr, false);
    else if (layer.operation == Operation::COPY)
      copy_scaled(out.data, in.data, layer.scale, layer.shift, in.channels, false, pixels);
    else
      for (ptrdiff_t i = mine.first; i < mine.end; ++i) {
        pool(layer, pixel_at(in, i, 0, 0), pixel_at(out, i, 0, 0));
        if (float* kept = saved(layer, i); kept && layer.operation == Operation::MAXIMUM)
          std::memcpy(kept, pixel_at(in, i, 0, 0), in.size() * sizeof(float));
      }
    team.wait();
    if (layer.activation == Activation::NONE && layer.addend == NOTHING) return;
    for_stretches(out, [&](ptrdiff_t image, ptrdiff_t at, ptrdiff_t within, ptrdiff_t length) {
      const float* addend = layer.addend == NOTHING ? nullptr : buffer(layer.addend) + at;
      float* slopes = saved(layer, image);
      activate(layer,
               {out.data + at, addend, slopes ? slopes + within : nullptr, length, out.channels},
               width(image));
    });
  }

  // An output's last user is the first to give it a gradient. The others add theirs.
  void backward(int number) const {
    const Layer& layer = network.layers[number];
    const Images in = input(layer), out = output(number);
    const auto has_gradient = [&](int of) { return network.layers[of].last_user != number; };
    if (layer.activation != Activation::NONE || layer.addend != NOTHING)
      for_stretches(out, [&](ptrdiff_t image, ptrdiff_t at, ptrdiff_t within, ptrdiff_t length) {
        const float* slopes = saved(layer, image);
        float* addend = layer.addend == NOTHING ? nullptr : buffer(layer.addend) + at;
        deactivate(out.data + at, slopes ? slopes + within : nullptr, addend,
                   addend && has_gradient(layer.addend), length * out.channels);
      });
    const bool adds = layer.source == IMAGE
                          ? network.last_reader != number
                          : has_gradient(layer.source) || layer.source == layer.addend;
    const Range mine = team.share(count());
    if (layer.operation == Operation::CONVOLVE) convolve(out, in, layer.back, nullptr, adds);
    else if (layer.operation == Operation::COPY)
      copy_scaled(in.data, out.data, layer.scale, nullptr, in.channels, adds,
                  team.share(count() * in.height * in.width));
    else
      for (ptrdiff_t i = mine.first; i < mine.end; ++i) {
        if (!adds) std::memset(pixel_at(in, i, 0, 0), 0, in.size() * sizeof(float));
        unpool(layer, saved(layer, i), pixel_at(out, i, 0, 0), pixel_at(in, i, 0, 0), width(i));
      }
    team.wait();
  }

  void run() const {
    const int layers = int(network.layers.size());
    for (int i = 0; i < layers; ++i) pass.is_backward ? backward(layers - 1 - i) : forward(i);
  }
};

ptrdiff_t workspace(const Network& network, bool is_backward, ptrdiff_t images, Team team) {
  ptrdiff_t most = 0;
  for (const Layer& layer : network.layers) {
    if (layer.operation != Operation::CONVOLVE) continue;
    const Filter& filter = is_backward ? layer.back : layer.forth;
    const Shape in = is_backward ? layer.out : layer.in, out = is_backward ? layer.in : layer.out;
    most = greater(most, filter.is_winograd ? Winograd(in, out, team).workspace()
                                            : Direct(in, out, filter.window).workspace(images));
  }
  return round_up(most, PANEL);
}

Team everyone() {
#ifdef _OPENMP
  return {omp_get_thread_num(), omp_get_num_threads()};
#else
  return {0, 1};
#endif
}

}  // namespace

// Each thread takes images of its own, unless they are too few or the weights too many.
void ISA::run(const Network& network, const Pass& pass) {
  const ptrdiff_t rows = pass.from.count;
  const bool is_joint =
      network.weights > HEAVY || (rows < pass.threads && network.products > WORTH_A_THREAD);
  const int threads = is_joint ? pass.threads : int(lesser(pass.threads, rows));
  const ptrdiff_t fitting = greater((is_joint ? TEAM_BLOCK : LONE_BLOCK) / network.largest, 1);
  const ptrdiff_t block = is_joint ? lesser(fitting, rows) : lesser(fitting, PIXELS);
  const ptrdiff_t buffer_size = round_up(block * network.largest, PANEL);
  const ptrdiff_t buffers = network.buffers * buffer_size;
  const ptrdiff_t each = buffers + workspace(network, pass.is_backward, block, {0, 1 + is_joint});
  thread_local Memory kept;
  float* const memory = kept.at_least(each * (is_joint ? 1 : threads));
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WithoutDenormals quick;
    const Team crowd = everyone(), team = is_joint ? crowd : Team{0, 1};
    const Range mine = is_joint ? Range{0, rows} : crowd.share(rows);
    float* own = memory + (is_joint ? 0 : crowd.rank * each);
    for (ptrdiff_t first = mine.first; first < mine.end; first += block) {
      const Range images{first, lesser(first + block, mine.end)};
      Block{network, pass, images, team, own, own + buffers, buffer_size}.run();
    }
  }
}

}  // namespace robfast
