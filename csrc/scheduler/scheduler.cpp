#include "scheduler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace robfast {
namespace {

constexpr size_t LAST_STEPS = 2;  // of a run whose radius follows its margin

// Each of these is followed, in BatchKind, by the forward kind of the same precision.
bool has_gradients(BatchKind kind) {
  return kind == BatchKind::GRADIENT || kind == BatchKind::EXACT_GRADIENT;
}

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// The largest magnitude among the logits. As in a verdict, a class
// that is masked with a huge negative number does not count.
float size_of(const float* logits, size_t count) {
  float first = -INFINITE, second = -INFINITE, largest = 0;
  for (size_t i = 0; i < count; ++i) {
    second = std::max(second, std::min(first, logits[i]));
    first = std::max(first, logits[i]);
  }
  const float highest = std::max(std::fabs(first), std::isfinite(second) ? std::fabs(second) : 0);
  for (size_t i = 0; i < count; ++i)
    if (std::isfinite(logits[i]) && logits[i] > -std::max(1000.f, 100 * highest))
      largest = std::max(largest, std::fabs(logits[i]));
  return largest;
}

// As in a verdict, a log-probability may be minus infinity, so long as not all are.
bool is_valid(const float* logits, size_t count) {
  size_t faults = 0, lowest = 0;
  for (size_t i = 0; i < count; ++i) {
    faults += !(logits[i] < INFINITE);
    lowest += logits[i] == -INFINITE;
  }
  return faults == 0 && lowest < count;
}

}  // namespace

Scheduler::Scheduler(int run_slots, int sample_slots, int shelves, Problem problem)
    : shelves_(shelves), problem_(problem) {
  require(problem.height > 0 && problem.width > 0, "an image needs a height and a width");
  require(problem.classes > 1 && shelves > 0 && run_slots >= shelves,
          "it takes two classes, a shelf, and a run slot for each shelf");
  require(problem.eps >= 0 && problem.low <= problem.high &&
              std::isfinite(problem.eps + problem.low + problem.high),
          "eps and the pixel range must be finite and in order");
  require(sample_slots > 0 && sample_slots <= run_slots,
          "it takes a sample slot, and a run slot for each sample slot");
  sample_slots_.resize(sample_slots);
  run_slots_.resize(run_slots);
  for (int slot = run_slots; slot-- > 0;) free_run_slots_.push_back(slot);
}

int Scheduler::spare_slots() const {
  return std::max(int(free_run_slots_.size()) - run_slots_wanted_, 0);
}

Scheduler::SampleSlot& Scheduler::idle_sample_slot(int sample_slot) {
  SampleSlot& s = sample_slots_.at(sample_slot);
  require(s.run_slots.empty() && s.unstarted.empty(), "the sample slot's runs have not ended");
  return s;
}

void Scheduler::admit(int sample_slot, int sample, int label) {
  SampleSlot& s = idle_sample_slot(sample_slot);
  require(label >= 0 && label < problem_.classes, "the label is not a class");
  s = {sample, label};
  s.filled_shelves.resize(shelves_);
}

void Scheduler::begin(int sample_slot, std::vector<Run> runs) {
  SampleSlot& s = idle_sample_slot(sample_slot);
  require(s.label >= 0, "the sample slot has no sample");
  require(!runs.empty(), "the list of runs is empty");
  std::vector<bool> claimed(shelves_);
  for (const Run& run : runs) {
    require(run.plan != nullptr, "the run has no plan");
    require(run.place >= 0, "the run's place is negative");
    require(run.radius > 0 && run.radius < INFINITE, "the run's radius must be above 0");
    require(run.radius <= 1 || run.plan->quiet, "a run in a larger ball needs a quiet plan");
    require(run.target >= 0 && run.target < problem_.classes, "the run's target is not a class");
    require(std::min(run.shelf, run.origin) >= 0 && std::max(run.shelf, run.origin) < shelves_,
            "the run names a shelf beyond the attack's `shelves`");
    require(!claimed[run.shelf], "runs that are yielded together need a shelf each");
    claimed[run.shelf] = true;
    require(run.plan->start != Move::SHELF || run.is_given || s.filled_shelves[run.origin],
            "the run starts from a shelf that no earlier run has filled");
    require(!run.plan->has_checkpoints || run.beat == -INFINITE,
            "a run with checkpoints needs its own best point, so it cannot take `beat`");
  }
  run_slots_wanted_ += int(runs.size());
  s.unstarted = std::move(runs);
  s.last_candidate = INFINITE;
  s.doubtful_slot = -1;
  s.doubtful_margin = INFINITE;
  unstarted_.push_back(sample_slot);
}

std::vector<Command> Scheduler::start_runs() {
  std::vector<Command> commands;
  while (!unstarted_.empty() &&
         sample_slots_[unstarted_.front()].unstarted.size() <= free_run_slots_.size()) {
    const int sample_slot = unstarted_.front();
    unstarted_.pop_front();
    SampleSlot& s = sample_slots_[sample_slot];
    for (Run& run : std::exchange(s.unstarted, {})) {
      const int slot = free_run_slots_.back();
      free_run_slots_.pop_back();
      --run_slots_wanted_;
      s.exact |= run.plan->exact && problem_.exact_below > 0;
      Command common{};
      common.slot = slot;
      common.seat = sample_slot;
      common.seats = int(sample_slots_.size());
      common.sample = s.sample;
      common.run = s.runs_started++;
      common.height = problem_.height;
      common.width = problem_.width;
      common.support = run.place;
      common.norm = int(problem_.norm);
      common.low = problem_.low;
      common.high = problem_.high;
      run_slots_[slot] = {sample_slot, {std::move(run), common, s.label, problem_}};
      commands.push_back(run_slots_[slot].progress.start());
      s.run_slots.push_back(slot);
    }
    Ended none;  // a new run has a pass to make
    next_round(sample_slot, none);
  }
  return commands;
}

std::array<size_t, size_t(BatchKind::COUNT)> Scheduler::waiting() const {
  std::array<size_t, size_t(BatchKind::COUNT)> counts;
  for (size_t kind = 0; kind < counts.size(); ++kind) counts[kind] = queues_[kind].size();
  return counts;
}

bool Scheduler::needs_gradient(int slot) const {
  return selected_kind_ != BatchKind::VERIFY && run_slots_[slot].progress.stage() == Stage::GRADIENT;
}

void Scheduler::put_back() {
  for (; !selected_.empty(); selected_.pop_back()) {
    const int slot = selected_.back();
    const bool is_rider = has_gradients(selected_kind_) && !needs_gradient(slot);
    queues_[size_t(selected_kind_) + is_rider].push_front(slot);
    SampleSlot& s = sample_slots_[run_slots_[slot].sample_slot];
    --s.forwards;
    s.backwards -= needs_gradient(slot);
  }
}

Batch Scheduler::select(BatchKind kind, size_t limit, bool shares, bool riders) {
  require(selected_.empty(), "the last engine step is not finished");
  for (size_t rider = 0; rider <= (riders && has_gradients(kind)); ++rider) {
    auto& queue = queues_.at(size_t(kind) + rider);
    const auto end = queue.begin() + std::min(limit - selected_.size(), queue.size());
    selected_.insert(selected_.end(), queue.begin(), end);
    queue.erase(queue.begin(), end);
  }
  const size_t n = selected_.size();
  selected_kind_ = kind;
  std::stable_sort(selected_.begin(), selected_.end(), [this](int a, int b) {
    return run_slots_[a].progress.run().loss < run_slots_[b].progress.run().loss;
  });

  Batch batch{std::vector<int64_t>(4 * n), {}};
  for (size_t row = 0; row < n; ++row) {
    const RunSlot& slot = run_slots_[selected_[row]];
    SampleSlot& s = sample_slots_[slot.sample_slot];
    const Run& run = slot.progress.run();
    ++s.forwards;
    s.backwards += needs_gradient(selected_[row]);
    const Plane source = kind == BatchKind::VERIFY        ? Plane::FOUND
                         : needs_gradient(selected_[row]) ? Plane::POINT
                                                            : Plane::PROBE;
    batch.table[row] = int64_t(source) * int64_t(run_slots_.size()) + selected_[row];
    if (shares && source == Plane::POINT && slot.progress.is_at_clean_image())
      batch.table[row] = int64_t(Plane::CLEAN) * int64_t(run_slots_.size()) + slot.sample_slot;
    batch.table[n + row] = s.label;
    batch.table[2 * n + row] = slot.progress.target();
    batch.table[3 * n + row] = slot.sample_slot;
    if (batch.losses.empty() || batch.losses.back().first != run.loss)
      batch.losses.emplace_back(run.loss, 0);
    ++batch.losses.back().second;
  }
  return batch;
}

std::vector<float> Scheduler::widths() const {
  std::vector<float> widths;
  for (int slot : selected_) widths.push_back(run_slots_[slot].progress.width());
  return widths;
}

Command Scheduler::observe_row(int slot, const float* logits, float loss) {
  RunSlot& run_slot = run_slots_[slot];
  Progress& progress = run_slot.progress;
  SampleSlot& s = sample_slots_[run_slot.sample_slot];
  const bool valid = is_valid(logits, problem_.classes);
  const bool reduced = problem_.exact_below > 0 && selected_kind_ < BatchKind::EXACT_GRADIENT;
  // An overflow in reduced precision is not the model's own.
  if (!valid && reduced) s.exact = true;
  else if (!valid) ++s.nonfinite;

  float doubt = 0;
  if (valid && problem_.exact_below > 0) {
    const float rounding = problem_.exact_below * size_of(logits, problem_.classes);
    const float margin = progress.margin(Judge::MARGIN, logits);
    if (progress.run().plan->tracks) {
      run_slot.is_near |= margin < rounding;
    } else {
      run_slot.is_near = std::fabs(margin) < rounding;
      if (reduced && needs_exact_pass(run_slot) && progress.stage() == Stage::PROBE)
        return progress.stay();
      if (reduced) doubt = rounding;
    }
  }
  auto [command, margin] = progress.observe(logits, loss, valid, doubt);
  if (!s.settled && !progress.run().plan->quiet) keep_candidate(slot, margin, doubt, command);
  return command;
}

// A run slot keeps one point for verification, so a candidate displaces its doubtful point.
void Scheduler::keep_candidate(int slot, float margin, float doubt, Command& command) {
  SampleSlot& s = sample_slots_[run_slots_[slot].sample_slot];
  if (margin <= -doubt && margin < s.last_candidate) {
    run_slots_[slot].candidate = margin;
    if (s.doubtful_slot == slot) s.doubtful_slot = -1;
    command.set(Flag::KEEP);
  } else if (std::fabs(margin) < doubt && margin < s.doubtful_margin) {
    s.doubtful_slot = slot;
    s.doubtful_margin = margin;
    command.set(Flag::KEEP);
  }
}

std::pair<Ended, std::vector<Command>> Scheduler::observe(const float* logits, const float* losses,
                                                          size_t rows, size_t classes) {
  require(selected_kind_ != BatchKind::VERIFY, "a verification batch ends with resume");
  require(rows == selected_.size() && classes == size_t(problem_.classes),
          "the model's output does not have a row per image and a column per class");
  Ended ended;
  std::vector<Command> commands;
  stepped_.clear();
  for (size_t row = 0; row < rows; ++row) {
    const RunSlot& slot = run_slots_[selected_[row]];
    SampleSlot& s = sample_slots_[slot.sample_slot];
    Command command = observe_row(selected_[row], logits + row * classes, losses[row]);
    command.row = int(row);
    if (command.has(Flag::SAVE)) s.filled_shelves[command.shelf] = true;
    commands.push_back(command);
    const Move move = Move(command.move);
    stepped_.push_back(move == Move::ASCEND || move == Move::BOUNDARY ? selected_[row] : -1);
    if (--s.awaited == 0) end_round(slot.sample_slot, ended);
  }
  selected_.clear();
  return {std::move(ended), std::move(commands)};
}

void Scheduler::absorb(const float* stats, size_t rows) {
  require(rows == stepped_.size(), "absorb takes a row of stats per command");
  for (size_t row = 0; row < rows; ++row)
    if (stepped_[row] >= 0)
      run_slots_[stepped_[row]].progress.absorb(stats + row * COLUMNS);
}

// Only the round's best candidate is verified.
void Scheduler::end_round(int sample_slot, Ended& ended) {
  SampleSlot& s = sample_slots_[sample_slot];
  int best = -1;
  for (int slot : s.run_slots) {
    const float margin = std::exchange(run_slots_[slot].candidate, INFINITE);
    if (margin < s.last_candidate) {
      s.last_candidate = margin;
      best = slot;
    }
  }
  if (best < 0) next_round(sample_slot, ended);
  else queues_[size_t(BatchKind::VERIFY)].push_back(best);
}

bool Scheduler::needs_exact_pass(const RunSlot& slot) const {
  if (sample_slots_[slot.sample_slot].exact) return true;
  if (!slot.is_near) return false;
  const Progress& progress = slot.progress;
  if (progress.run().plan->tracks) return progress.steps_left() <= LAST_STEPS;
  return progress.stage() == Stage::PROBE;
}

void Scheduler::next_round(int sample_slot, Ended& ended) {
  SampleSlot& s = sample_slots_[sample_slot];
  const auto enqueue = [&](int slot, BatchKind kind) {
    queues_[size_t(kind)].push_back(slot);
    ++s.awaited;
  };
  // A run's last exact pass waits for the other runs to end, so the sample waits for them only once.
  std::vector<int> ending;
  for (int slot : s.run_slots) {
    const Progress& progress = run_slots_[slot].progress;
    if (progress.stage() == Stage::OVER) continue;
    const bool exact = needs_exact_pass(run_slots_[slot]);
    if (progress.stage() == Stage::GRADIENT)
      enqueue(slot, exact ? BatchKind::EXACT_GRADIENT : BatchKind::GRADIENT);
    else if (exact && progress.is_at_last_pass()) ending.push_back(slot);
    else enqueue(slot, exact ? BatchKind::EXACT_FORWARD : BatchKind::FORWARD);
  }
  if (s.awaited > 0) return;
  for (int slot : ending) enqueue(slot, BatchKind::EXACT_FORWARD);
  if (s.awaited > 0) return;
  if (s.doubtful_slot >= 0 && !s.settled) {
    queues_[size_t(BatchKind::VERIFY)].push_back(std::exchange(s.doubtful_slot, -1));
    s.is_verifying_doubtful = true;
    return;
  }
  std::vector<Outcome> outcomes;
  for (int slot : s.run_slots) outcomes.push_back(run_slots_[slot].progress.take_outcome());
  ended.emplace_back(sample_slot, std::move(outcomes));
  release_run_slots(s);
}

void Scheduler::release_run_slots(SampleSlot& s) {
  free_run_slots_.insert(free_run_slots_.end(), s.run_slots.begin(), s.run_slots.end());
  s.run_slots.clear();
}

Ended Scheduler::resume(const bool* settled, size_t rows, bool go_on) {
  require(selected_kind_ == BatchKind::VERIFY && rows == selected_.size(),
          "resume takes one flag per verified candidate");
  Ended ended;
  for (size_t row = 0; row < rows; ++row) {
    const int sample_slot = run_slots_[selected_[row]].sample_slot;
    SampleSlot& s = sample_slots_[sample_slot];
    s.settled = settled[row];
    const bool was_in_doubt = std::exchange(s.is_verifying_doubtful, false);
    if (!s.settled && !was_in_doubt && !s.exact && problem_.exact_below > 0) {
      s.exact = true;  // the copy has misled this sample
      s.last_candidate = INFINITE;
    }
    if (s.settled && !go_on) release_run_slots(s);
    else next_round(sample_slot, ended);
  }
  selected_.clear();
  return ended;
}

std::array<int64_t, 3> Scheduler::counts(int sample_slot) const {
  const SampleSlot& s = sample_slots_.at(sample_slot);
  return {s.forwards, s.backwards, s.nonfinite};
}

}  // namespace robfast
