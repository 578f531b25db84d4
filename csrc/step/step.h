// The fused step on a CPU. kernels/steps/eager_step.py is the reference.
#pragma once

#include <cstddef>

#include "../command.h"

namespace robfast {

constexpr int MOST_THREADS = 4096;

struct Extent {
  size_t planes, slots, length, gradient_rows;
};

// Throws std::invalid_argument unless every command stays within `extent`, and none writes what
// another uses.
void check_commands(const Command* commands, size_t count, Extent extent);

// Runs checked commands, and writes COLUMNS numbers for each.
void step(float* state, const float* gradient, const Command* commands, size_t count,
          Extent extent, uint64_t seed, int threads, float* stats);

}  // namespace robfast
