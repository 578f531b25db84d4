// APGD's and ACG's rule for halving the step size.
#pragma once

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

}  // namespace robfast
