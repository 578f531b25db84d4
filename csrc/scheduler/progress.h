// One run's position in its plan: the best point, the step size, and the next command.
#pragma once

#include <utility>

#include "checkpoints.h"
#include "plan.h"

namespace robfast {

// Before a step's gradient pass, before its probe, or past the last step.
enum class Stage { GRADIENT, PROBE, OVER };

class Progress {
 public:
  Progress() = default;
  // `common` has the fields that all of the run's commands share.
  Progress(Run run, Command common, int label, const Problem& problem);

  const Run& run() const { return run_; }
  Stage stage() const { return stage_; }
  // The width of the soft slopes in the pass that `stage` asks for.
  float width() const;
  size_t steps_left() const { return run_.plan->steps.size() - step_; }
  bool is_at_last_pass() const {
    return stage_ == Stage::PROBE && steps_left() == (run_.plan->squares ? 0 : 1);
  }
  int target() const;
  bool is_at_clean_image() const { return passes_ == 0 && run_.plan->start == Move::CLEAN; }
  float best_loss() const { return outcome_.loss; }
  Outcome take_outcome() { return std::move(outcome_); }
  float margin(Judge judge, const float* logits) const;

  Command start() const;
  // Changes nothing, so that the pass can be made again.
  Command stay() const { return next_command(); }
  // Takes the pass that `stage` asked for. Returns what to do next, and the margin if it is judged.
  // Logits that are not `valid` have no margin and no loss. A margin within `doubt` of 0 may be
  // rounding, so the point ranks as if its margin were `doubt`.
  std::pair<Command, float> observe(const float* logits, float loss, bool valid, float doubt);
  // Takes the kernel's stats for the last command.
  void absorb(const float* stats);

 private:
  bool improves(float loss);
  Command next_command() const;
  float reach(float radius) const;
  float score(float loss) const;
  void track(float loss);
  void ascend(Command& command, float loss, bool best);
  void propose(Command& command, bool best);
  void seek_boundary(Command& command, float loss);
  void advance();

  Run run_;
  Command common_;
  Problem problem_;
  int label_ = 0;
  Outcome outcome_;
  Checkpoints checkpoints_;
  Sparsity sparsity_;
  Stage stage_ = Stage::GRADIENT;
  size_t step_ = 0, passes_ = 0, ascents_ = 0;
  float size_scale_ = 1, first_loss_ = 0;
  float radius_ = 1;                            // in units of eps
  float slope_ = 0, support_ = 0, length_ = 0;  // as measured at the present point
  int rivals_seen_ = 0;                         // at this point, for the nearest boundary
};

}  // namespace robfast
