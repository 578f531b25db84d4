// Per-sample bookkeeping: reads each pass's logits and loss, and writes the step kernel's commands.
//
// A sample occupies a sample slot, and each of its current runs a run slot (`slot` for short).
// Those runs advance in rounds of one pass each, so that what a sample finds and spends does not
// depend on how batches were cut.
#pragma once

#include <array>
#include <deque>
#include <utility>

#include "progress.h"

namespace robfast {

// What the model does in one engine step. The exact kinds use the user's own model. A forward pass
// takes it if its margin is within the search copy's rounding. A gradient needs only its signs, so
// it takes it only where the copy has misled the sample, or where the margin steers the radius.
enum class BatchKind { GRADIENT, FORWARD, EXACT_GRADIENT, EXACT_FORWARD, VERIFY, COUNT };

struct Batch {
  // Four rows of equal length: row of the flattened state, label, target, sample slot.
  std::vector<int64_t> table;
  // (loss, count) for each stretch of the batch that shares a loss.
  std::vector<std::pair<int, int>> losses;
};

// Sample slots whose runs have all ended, with an outcome for each run.
using Ended = std::vector<std::pair<int, std::vector<Outcome>>>;

class Scheduler {
 public:
  Scheduler(int run_slots, int sample_slots, int shelves, Problem problem);

  // Run slots that no run has or waits for.
  int spare_slots() const;
  void admit(int sample_slot, int sample, int label);
  void begin(int sample_slot, std::vector<Run> runs);
  // Gives run slots to the runs that wait for them. The commands must run before the next select.
  std::vector<Command> start_runs();

  std::array<size_t, size_t(BatchKind::COUNT)> waiting() const;
  // Takes up to `limit` runs that wait for this kind of batch, and counts their passes. With
  // `shares`, runs at one clean image all point to its row, so that one forward pass serves them.
  // With `riders`, runs that need only a forward pass fill what a gradient batch leaves free.
  Batch select(BatchKind kind, size_t limit, bool shares, bool riders = false);
  // For each selected row, the width of its soft slopes.
  std::vector<float> widths() const;
  // Undoes select, when the batch did not fit in memory.
  void put_back();
  // Ends a gradient or forward batch. The commands must run before those of start_runs.
  std::pair<Ended, std::vector<Command>> observe(const float* logits, const float* losses,
                                                 size_t rows, size_t classes);
  // Takes the kernel's stats for the last observe's commands. They may wait until the next observe.
  void absorb(const float* stats, size_t rows);
  // Ends a verification batch. Samples that are not `settled` go on with their runs. With `go_on`
  // the settled do too, but have no more candidates.
  Ended resume(const bool* settled, size_t rows, bool go_on);

  // Forward and backward passes, and those whose output was not finite.
  std::array<int64_t, 3> counts(int sample_slot) const;
  // Of the run that has this slot, or had it last.
  float best_loss(int slot) const { return run_slots_.at(slot).progress.best_loss(); }

 private:
  struct SampleSlot {
    int sample = 0, label = -1, runs_started = 0;
    int64_t forwards = 0, backwards = 0, nonfinite = 0;
    std::vector<bool> filled_shelves;  // which shelves hold a point of this sample
    std::vector<Run> unstarted;
    std::vector<int> run_slots;
    bool exact = false, settled = false;
    int awaited = 0;             // passes left in this round
    float last_candidate = INFINITE;  // the last candidate's margin; the next must be lower
    // Of the present runs' points whose margins are in doubt, the lowest. It is verified last.
    int doubtful_slot = -1;
    float doubtful_margin = INFINITE;
    bool is_verifying_doubtful = false;
  };

  struct RunSlot {
    int sample_slot = 0;
    Progress progress;
    float candidate = INFINITE;  // its margin, if this round's pass found one
    bool is_near = false;        // its last margin was within the copy's rounding of 0
  };

  SampleSlot& idle_sample_slot(int sample_slot);
  bool needs_gradient(int slot) const;
  bool needs_exact_pass(const RunSlot& slot) const;
  Command observe_row(int slot, const float* logits, float loss);
  void keep_candidate(int slot, float margin, float doubt, Command& command);
  void end_round(int sample_slot, Ended& ended);
  void next_round(int sample_slot, Ended& ended);
  void release_run_slots(SampleSlot& s);

  const int shelves_;
  const Problem problem_;
  std::vector<SampleSlot> sample_slots_;
  std::vector<RunSlot> run_slots_;
  std::vector<int> free_run_slots_;
  std::deque<int> unstarted_;  // sample slots
  int run_slots_wanted_ = 0;
  std::array<std::deque<int>, size_t(BatchKind::COUNT)> queues_;  // run slots
  std::vector<int> selected_;
  std::vector<int> stepped_;  // the slot of each of the last observe's commands, or -1
  BatchKind selected_kind_ = BatchKind::GRADIENT;
};

}  // namespace robfast
