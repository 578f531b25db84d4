// What the scheduler is asked to do, and what it answers. robfast/attacks/run.py documents both.
#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "../command.h"

namespace robfast {

constexpr float INFINITE = std::numeric_limits<float>::infinity();

// Which margin, if any, decides whether a pass has found a candidate.
enum class Judge { NONE, MARGIN, TARGET };

// Which class's decision boundary FAB steps to.
enum class Boundary { NONE, TARGET, NEAREST };

// Lengths are in units of the run's radius.
struct Step {
  float size, radius, shrink, noise, drop_below;
  Judge judge;
  bool probe, checkpoint;
  float soft, track, grow;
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
  bool squares, exact;
  Switch later;
  Boundary boundary;
  bool sparse, quiet, has_checkpoints, tracks;
};

struct Run {
  std::shared_ptr<const Plan> plan;
  int loss, target, shelf, origin;
  float beat, radius;
  int place;
  bool is_given;  // the engine has put its start on the shelf `origin`
};

struct Problem {
  int classes, height, width;
  Norm norm;
  float eps, low, high;
  float calibrated;   // the radius, in units of eps, at which the soft slopes were calibrated
  float exact_below;  // a margin within this share of the largest logit is in doubt
  uint64_t seed;
};

struct Outcome {
  float loss = -INFINITE, margin = INFINITE;
  float radius = 0;  // of the best point's ball
  // The first step's rise in loss, as the gradient predicted it and as it was measured; and
  // 1 - the cosine between the gradients before and after that step.
  float promised = 0, delivered = 0, bend = 0;
  bool has_promise = false;  // whether `promised` was measured, on a step that moved
  std::vector<float> logits, last_logits;
};

}  // namespace robfast
