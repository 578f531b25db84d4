// Per-sample bookkeeping: reads each pass's logits and loss, and writes the step kernel's commands.
//
// A sample has a seat, and each of its current runs a slot. Those runs advance in rounds of one
// pass each, so that what a sample finds and spends does not depend on how batches were cut.
#pragma once

#include <array>
#include <deque>
#include <utility>

#include "progress.h"

namespace robfast {

// The exact kinds are for samples so near the boundary that the search copy's rounding decides.
enum class Tick { GRADIENT, FORWARD, EXACT_GRADIENT, EXACT_FORWARD, VERIFY, COUNT };

struct Batch {
  // Four rows of equal length: row of the flattened state, label, target, seat.
  std::vector<int64_t> table;
  // (loss, count) for each stretch of the batch that shares a loss.
  std::vector<std::pair<int, int>> losses;
};

// Seats whose runs have all ended, with an outcome for each run.
using Ended = std::vector<std::pair<int, std::vector<Outcome>>>;

class Scheduler {
 public:
  Scheduler(int slots, int seats, int shelves, Problem problem);

  // Slots that no run has or waits for.
  int spare_slots() const;
  void admit(int seat, int sample, int label);
  void begin(int seat, std::vector<Run> runs);
  // Gives slots to the runs that wait for them. The commands must run before the next select.
  std::vector<Command> start_runs();

  std::array<size_t, size_t(Tick::COUNT)> waiting() const;
  // Takes up to `limit` slots that wait for this kind of tick, and counts their passes. If it
  // `shares`, a sample's runs that are at its clean image all name that row.
  Batch select(Tick tick, size_t limit, bool shares);
  // For each selected row, the width of its soft slopes.
  std::vector<float> widths() const;
  // Undoes select, when the batch did not fit in memory.
  void put_back();
  // Ends a gradient or forward tick. The commands must run before those of start_runs.
  std::pair<Ended, std::vector<Command>> observe(const float* logits, const float* losses,
                                                 size_t rows, size_t classes);
  // Takes the kernel's stats for the last observe's commands. They may wait until the next observe.
  void absorb(const float* stats, size_t rows);
  // Ends a verification tick. Samples that are not `settled` go on with their runs. With `go_on`
  // the settled do too, but have no more candidates.
  Ended resume(const bool* settled, size_t rows, bool go_on);

  // Forward and backward passes, and those whose output was not finite.
  std::array<int64_t, 3> counts(int seat) const;
  // Of the run that has this slot, or had it last.
  float best_loss(int slot) const { return slots_.at(slot).progress.best_loss(); }

 private:
  struct Seat {
    int sample = 0, label = -1, runs_started = 0;
    int64_t forwards = 0, backwards = 0, nonfinite = 0;
    std::vector<bool> stocked;  // which shelves hold a point of this sample
    std::vector<Run> unstarted;
    std::vector<int> slots;
    bool exact = false, settled = false;
    int awaited = 0;             // passes left in this round
    float nominated = INFINITE;  // the last candidate's margin; the next must be lower
  };

  struct Slot {
    int seat = 0;
    Progress progress;
    float candidate = INFINITE;  // its margin, if this round's pass found one
  };

  Seat& idle_seat(int seat);
  bool selected_gradients() const;
  void end_round(int seat, Ended& ended);
  void next_round(int seat, Ended& ended);
  void vacate(Seat& seat);

  const int shelves_;
  const Problem problem_;
  std::vector<Seat> seats_;
  std::vector<Slot> slots_;
  std::vector<int> free_slots_;
  std::deque<int> unstarted_;  // seats
  int slots_wanted_ = 0;
  std::array<std::deque<int>, size_t(Tick::COUNT)> queues_;  // slots
  std::vector<int> selected_;
  std::vector<int> stepped_;  // the slot of each of the last observe's commands, or -1
  Tick selected_tick_ = Tick::GRADIENT;
};

}  // namespace robfast
