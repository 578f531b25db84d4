// What the scheduler is asked to do, and what it answers. robfast/attacks/run.py documents both.
#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "command.h"

namespace robfast {

constexpr float INFINITE = std::numeric_limits<float>::infinity();

// Which margin, if any, decides whether a pass has found a candidate.
enum class Judge { NONE, MARGIN, TARGET };

// Lengths are in units of eps.
struct Step {
  float size, radius, shrink, noise, drop_below;
  Judge judge;
  bool probe, checkpoint;
  float soft;
};

// Takes the place of the plan's rule and inertia in every step that is no longer than `size`.
struct Switch {
  float size;
  Rule rule;
  float inertia;
};

struct Plan {
  std::vector<Step> steps;
  Move start;
  Rule rule;
  float beta_scale, beta_floor, inertia;
  bool squares, exact, has_checkpoints;
  Switch later;
};

struct Run {
  std::shared_ptr<const Plan> plan;
  int loss, target, shelf, origin;
  float beat;
};

struct Outcome {
  float loss = -INFINITE, margin = INFINITE;
  float promised = 0, delivered = 0, bend = 0;
  bool has_promise = false;  // its first step moved, and the kernel's stats came before it ended
  std::vector<float> logits, last_logits;
};

}  // namespace robfast
