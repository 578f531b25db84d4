// APGD's and ACG's rules for the step size.
#pragma once

#include <algorithm>
#include <cmath>

namespace robfast {

class Checkpoints {
 public:
  // Takes the loss at each iterate, the start included, and the best loss with it counted.
  // True if the step size is to be halved and the best point restored.
  bool observe(float loss, float best, bool is_checkpoint) {
    if (started_) {
      ++steps_;
      rises_ += loss > previous_;
    } else {
      started_ = true;
      best_at_last_ = best;
    }
    previous_ = loss;
    if (!is_checkpoint) return false;
    const bool oscillates = 4 * rises_ <= 3 * steps_;
    const bool stalled = !just_halved_ && best == best_at_last_;
    just_halved_ = oscillates || stalled;
    best_at_last_ = best;
    steps_ = rises_ = 0;
    return just_halved_;
  }

 private:
  bool started_ = false, just_halved_ = true;
  int steps_ = 0, rises_ = 0;
  float previous_ = 0, best_at_last_ = 0;
};

// APGD's rule in L1: steps move fewer pixels than the best point has, and shrink while it gets no
// sparser. A support of 0 is one that is not known yet.
class Sparsity {
 public:
  void improve(float support) { best_ = support; }
  // At a checkpoint. True if the best point is to be restored.
  bool adapt(float& size_scale) {
    const bool is_sparser = best_ < 0.95f * last_;
    size_scale = is_sparser ? 1 : std::max(size_scale / 1.5f, 0.1f);
    last_ = best_;
    return is_sparser;
  }
  int moving() const { return int(std::ceil(last_ / 1.5f)); }

 private:
  float best_ = 0, last_ = 0;
};

}  // namespace robfast
