// Per-slot bookkeeping: reads each pass's logits and loss, and writes the step kernel's commands.
#pragma once

#include <array>
#include <deque>
#include <utility>

#include "checkpoints.h"
#include "plan.h"

namespace robfast {

enum class Tick { GRADIENT, FORWARD, VERIFY, COUNT };

struct Batch {
  // Four rows of equal length: row of the flattened state, label, target, slot.
  std::vector<int64_t> table;
  // (loss, count) for each stretch of the batch that shares a loss.
  std::vector<std::pair<int, int>> losses;
};

using Ended = std::vector<std::pair<int, Outcome>>;

class Scheduler {
 public:
  Scheduler(int slots, int classes, int shelves, float eps, float low, float high);

  void admit(int slot, int sample, int label);
  void begin(int slot, Run run);

  std::array<size_t, size_t(Tick::COUNT)> waiting() const;
  // Takes up to `limit` slots that wait for this kind of tick, and counts their passes.
  Batch select(Tick tick, size_t limit);
  // Ends a gradient or forward tick.
  Ended observe(const float* logits, const float* losses, size_t rows, size_t classes);
  // Ends a verification tick. Slots that are not `settled` go on with their runs.
  Ended resume(const bool* settled, size_t rows);
  // The commands written since the last call. They must run before the next select.
  std::vector<Command> take_commands();

  std::pair<int64_t, int64_t> passes(int slot) const;

 private:
  // Where a run is: before a step's gradient pass, before its probe, or past its end.
  enum class Stage { GRADIENT, PROBE, OVER };

  struct Progress {
    Run run;
    Outcome outcome;
    Checkpoints checkpoints;
    Stage stage = Stage::GRADIENT;
    size_t step = 0;
    float size_scale = 1;
    float nominated = INFINITE;  // the margin of the last candidate
  };

  struct Slot {
    int sample = 0, label = -1, runs = 0, command = -1;
    int64_t forwards = 0, backwards = 0;
    bool busy = false;
    std::vector<bool> stocked;  // which shelves hold a point of this sample
    Progress progress;
  };

  Slot& idle_slot(int slot);
  Command& command(int slot);
  bool judge(int slot, Judge kind, const float* logits, float loss);
  void after_gradient(int slot, int row, const float* logits, float loss);
  void after_probe(int slot, const float* logits, float loss);
  void advance(Progress& progress);
  void dispatch(int slot, Ended& ended);

  const int classes_, shelves_;
  const float eps_, low_, high_;
  std::vector<Slot> slots_;
  std::array<std::deque<int>, size_t(Tick::COUNT)> queues_;
  std::vector<int> selected_;
  Tick selected_tick_ = Tick::GRADIENT;
  std::vector<Command> commands_;
};

}  // namespace robfast
