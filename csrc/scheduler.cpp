#include "scheduler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace robfast {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

float margin_of(const float* logits, int classes, int label) {
  float rival = -INFINITE;
  for (int c = 0; c < classes; ++c)
    if (c != label) rival = std::max(rival, logits[c]);
  return logits[label] - rival;
}

}  // namespace

Scheduler::Scheduler(int slots, int classes, int shelves, float eps, float low, float high)
    : classes_(classes), shelves_(shelves), eps_(eps), low_(low), high_(high) {
  require(slots > 0 && classes > 1 && shelves > 0, "it takes a slot, two classes and a shelf");
  slots_.resize(slots);
}

Scheduler::Slot& Scheduler::idle_slot(int slot) {
  Slot& s = slots_.at(slot);
  require(!s.busy, "the slot is in the middle of a run");
  return s;
}

void Scheduler::admit(int slot, int sample, int label) {
  Slot& s = idle_slot(slot);
  require(label >= 0 && label < classes_, "the label is not a class");
  s.sample = sample;
  s.label = label;
  s.runs = 0;
  s.stocked.assign(shelves_, false);
  s.forwards = s.backwards = 0;
}

// One command serves both the end of a run (SAVE) and the start of the slot's next run.
Command& Scheduler::command(int slot) {
  Slot& s = slots_[slot];
  if (s.command < 0) {
    s.command = int(commands_.size());
    Command& c = commands_.emplace_back();
    c.slot = slot;
    c.eps = eps_;
    c.low = low_;
    c.high = high_;
  }
  Command& c = commands_[s.command];
  c.sample = s.sample;
  c.run = s.runs - 1;
  return c;
}

void Scheduler::begin(int slot, Run run) {
  Slot& s = idle_slot(slot);
  require(s.label >= 0, "the slot has no sample");
  require(run.target >= 0 && run.target < classes_, "the run's target is not a class");
  require(std::min(run.shelf, run.origin) >= 0 && std::max(run.shelf, run.origin) < shelves_,
          "the run names a shelf beyond the attack's `shelves`");
  require(run.plan->start != Move::SHELF || s.stocked[run.origin],
          "the run starts from a shelf that no earlier run has filled");
  require(!run.plan->has_checkpoints || run.beat == -INFINITE,
          "a run with checkpoints needs its own best point, so it cannot take `beat`");
  s.busy = true;
  ++s.runs;
  s.progress = {std::move(run)};
  Command& c = command(slot);
  c.move = int(s.progress.run.plan->start);
  c.origin = s.progress.run.origin;
  c.step = 0;
  queues_[size_t(Tick::GRADIENT)].push_back(slot);
}

std::array<size_t, size_t(Tick::COUNT)> Scheduler::waiting() const {
  std::array<size_t, size_t(Tick::COUNT)> counts;
  for (size_t tick = 0; tick < counts.size(); ++tick) counts[tick] = queues_[tick].size();
  return counts;
}

Batch Scheduler::select(Tick tick, size_t limit) {
  require(selected_.empty() && commands_.empty(), "the last tick is not finished");
  auto& queue = queues_.at(size_t(tick));
  const size_t n = std::min(limit, queue.size());
  selected_.assign(queue.begin(), queue.begin() + n);
  queue.erase(queue.begin(), queue.begin() + n);
  selected_tick_ = tick;
  std::stable_sort(selected_.begin(), selected_.end(), [this](int a, int b) {
    return slots_[a].progress.run.loss < slots_[b].progress.run.loss;
  });

  const Plane source = tick == Tick::GRADIENT ? Plane::POINT
                       : tick == Tick::FORWARD ? Plane::PROBE
                                               : Plane::FOUND;
  Batch batch{std::vector<int64_t>(4 * n), {}};
  for (size_t row = 0; row < n; ++row) {
    const int slot = selected_[row];
    Slot& s = slots_[slot];
    const Run& run = s.progress.run;
    ++s.forwards;
    s.backwards += tick == Tick::GRADIENT;
    batch.table[row] = int64_t(source) * int64_t(slots_.size()) + slot;
    batch.table[n + row] = s.label;
    batch.table[2 * n + row] = run.target;
    batch.table[3 * n + row] = slot;
    if (batch.losses.empty() || batch.losses.back().first != run.loss)
      batch.losses.emplace_back(run.loss, 0);
    ++batch.losses.back().second;
  }
  return batch;
}

// Tracks the best point and nominates candidates. True if the point is the best so far.
bool Scheduler::judge(int slot, Judge kind, const float* logits, float loss) {
  const int label = slots_[slot].label;
  Progress& p = slots_[slot].progress;
  p.outcome.last_logits.assign(logits, logits + classes_);
  if (kind == Judge::NONE) return false;

  const float margin = kind == Judge::TARGET ? logits[label] - logits[p.run.target]
                                             : margin_of(logits, classes_, label);
  if (margin < p.outcome.margin) p.outcome.margin = margin;
  // After a candidate that did not settle the sample, only a better one is worth verifying.
  if (margin <= 0 && margin < p.nominated) {
    p.nominated = margin;
    command(slot).set(Flag::KEEP);
  }

  // The first point is the best even with a NaN loss, so that there is a snapshot to restore.
  const bool best = loss > p.outcome.loss || p.outcome.logits.empty();
  if (!best) return false;
  if (!std::isnan(loss)) p.outcome.loss = loss;
  p.outcome.logits = p.outcome.last_logits;
  if (p.outcome.loss >= p.run.beat) {
    Command& c = command(slot);
    c.set(Flag::SAVE);
    c.shelf = p.run.shelf;
    slots_[slot].stocked[c.shelf] = true;
  }
  return true;
}

void Scheduler::advance(Progress& p) {
  p.stage = ++p.step < p.run.plan->steps.size() ? Stage::GRADIENT : Stage::OVER;
}

void Scheduler::after_gradient(int slot, int row, const float* logits, float loss) {
  Progress& p = slots_[slot].progress;
  const Plan& plan = *p.run.plan;
  const Step& step = plan.steps[p.step];
  const bool best = judge(slot, step.judge, logits, loss);
  if (loss < step.drop_below) {
    p.stage = Stage::OVER;
    return;
  }

  Command& c = command(slot);
  if (p.checkpoints.observe(loss, p.outcome.loss, step.checkpoint)) {
    p.size_scale *= 0.5f;
    c.set(Flag::RESTORE, !best);
  }
  const bool first = p.step == 0;
  c.move = int(Move::ASCEND);
  c.row = row;
  c.shelf = p.run.shelf;
  c.step = int(p.step) + 1;
  c.rule = int(first ? Rule::PLAIN : plan.rule);
  c.beta_scale = plan.beta_scale;
  c.beta_floor = plan.beta_floor;
  c.inertia = first ? 0.0f : plan.inertia;
  c.size = step.size * p.size_scale * eps_;
  c.radius = step.radius * eps_;
  c.jolt = step.jolt * eps_;
  c.set(Flag::SNAPSHOT, best && plan.has_checkpoints);
  c.set(Flag::REMEMBER, plan.rule != Rule::PLAIN);
  c.set(Flag::TRAIL, plan.inertia != 0);
  c.set(Flag::PROBE, step.probe);
  if (step.probe) p.stage = Stage::PROBE;
  else advance(p);
}

void Scheduler::after_probe(int slot, const float* logits, float loss) {
  Slot& s = slots_[slot];
  judge(slot, Judge::MARGIN, logits, loss);
  if (s.command >= 0) commands_[s.command].set(Flag::FROM_PROBE);
  advance(s.progress);
}

void Scheduler::dispatch(int slot, Ended& ended) {
  Slot& s = slots_[slot];
  if (s.progress.stage == Stage::OVER) {
    s.busy = false;
    ended.emplace_back(slot, std::move(s.progress.outcome));
  } else {
    const Tick tick = s.progress.stage == Stage::GRADIENT ? Tick::GRADIENT : Tick::FORWARD;
    queues_[size_t(tick)].push_back(slot);
  }
}

Ended Scheduler::observe(const float* logits, const float* losses, size_t rows, size_t classes) {
  require(selected_tick_ != Tick::VERIFY, "a verification tick ends with resume");
  require(rows == selected_.size() && classes == size_t(classes_),
          "the model's output does not have a row per image and a column per class");
  Ended ended;
  for (size_t row = 0; row < rows; ++row) {
    const int slot = selected_[row];
    const float* z = logits + row * classes;
    if (selected_tick_ == Tick::GRADIENT) after_gradient(slot, int(row), z, losses[row]);
    else after_probe(slot, z, losses[row]);
    const int written = slots_[slot].command;
    if (written >= 0 && commands_[written].has(Flag::KEEP))
      queues_[size_t(Tick::VERIFY)].push_back(slot);
    else dispatch(slot, ended);
  }
  selected_.clear();
  return ended;
}

Ended Scheduler::resume(const bool* settled, size_t rows) {
  require(selected_tick_ == Tick::VERIFY && rows == selected_.size(),
          "resume takes one flag per verified slot");
  Ended ended;
  for (size_t row = 0; row < rows; ++row) {
    if (settled[row]) slots_[selected_[row]].busy = false;
    else dispatch(selected_[row], ended);
  }
  selected_.clear();
  return ended;
}

std::vector<Command> Scheduler::take_commands() {
  for (const Command& c : commands_) slots_[c.slot].command = -1;
  return std::exchange(commands_, {});
}

std::pair<int64_t, int64_t> Scheduler::passes(int slot) const {
  const Slot& s = slots_.at(slot);
  return {s.forwards, s.backwards};
}

}  // namespace robfast
