#include "progress.h"

#include <algorithm>
#include <cmath>

#include "philox.h"

namespace robfast {

Progress::Progress(Run run, Command common, int label, int classes, uint64_t seed)
    : run_(std::move(run)), common_(common), label_(label), classes_(classes), seed_(seed) {
  if (run_.plan->squares) stage_ = Stage::PROBE;
  common_.shelf = run_.shelf;
  common_.origin = run_.origin;
}

Command Progress::start() const {
  Command command = common_;
  command.move = int(run_.plan->start);
  command.set(Flag::PROBE, stage_ == Stage::PROBE);
  return command;
}

float Progress::margin(Judge judge, const float* logits) const {
  if (judge == Judge::NONE) return INFINITE;
  if (judge == Judge::TARGET) return logits[label_] - logits[run_.target];
  float rival = -INFINITE;
  for (int c = 0; c < classes_; ++c)
    if (c != label_) rival = std::max(rival, logits[c]);
  return logits[label_] - rival;
}

// The first point is the best even with a NaN loss, so that there is a snapshot to restore.
bool Progress::improves(float loss) {
  if (!(loss > outcome_.loss || outcome_.logits.empty())) return false;
  if (!std::isnan(loss)) outcome_.loss = loss;
  outcome_.logits = outcome_.last_logits;
  return true;
}

std::pair<Command, float> Progress::observe(const float* logits, float loss, bool valid) {
  if (!valid) loss = NAN;
  const Plan& plan = *run_.plan;
  if (passes_ == 0) first_loss_ = loss;
  if (passes_++ == 1) outcome_.delivered = loss - first_loss_;
  const bool probed = stage_ == Stage::PROBE;
  const Judge judge = probed ? Judge::MARGIN : plan.steps[step_].judge;
  const float judged = valid ? margin(judge, logits) : INFINITE;
  if (judged < outcome_.margin) outcome_.margin = judged;
  outcome_.last_logits.assign(logits, logits + classes_);
  const bool best = judge != Judge::NONE && improves(loss);

  Command command = common_;
  command.set(Flag::FROM_PROBE, probed);
  command.set(Flag::SAVE, best && outcome_.loss >= run_.beat);
  if (plan.squares) propose(command, best);
  else if (probed) advance();
  else if (loss < plan.steps[step_].drop_below) stage_ = Stage::OVER;
  else ascend(command, loss, best);
  return {command, judged};
}

// A slot may have a new run by the time its stats come; that run has not ascended yet.
void Progress::absorb(const float* stats) {
  if (ascents_ == 1) outcome_.promised = stats[int(Stat::GAIN)];
  if (ascents_ == 1) outcome_.has_promise = run_.plan->steps[0].size > 0;
  if (ascents_ == 2) outcome_.bend = 1 - stats[int(Stat::COSINE)];
}

void Progress::propose(Command& c, bool best) {
  if (step_ == run_.plan->steps.size()) {
    stage_ = Stage::OVER;
    return;
  }
  const double area = double(run_.plan->steps[step_++].size) * c.height * c.width;
  const auto side = [](double exact, int most) { return int(std::clamp(exact + 0.5, 1., 1. * most)); };
  const int rows = side(std::sqrt(area), c.height);
  const int columns = side(std::max(std::sqrt(area), area / c.height), c.width);
  c.move = int(Move::SQUARE);
  c.step = int(step_);
  c.set(Flag::ACCEPT, best);
  // No row is long enough for its noise to reach this counter.
  const Words place = philox(seed_, {~0u, uint32_t(c.step), uint32_t(c.run), uint32_t(c.sample)});
  c.top = int(place.a % uint32_t(c.height - rows + 1));
  c.left = int(place.b % uint32_t(c.width - columns + 1));
  c.bottom = c.top + rows;
  c.right = c.left + columns;
}

void Progress::ascend(Command& c, float loss, bool best) {
  const Plan& plan = *run_.plan;
  const Step& step = plan.steps[step_];
  if (checkpoints_.observe(loss, outcome_.loss, step.checkpoint)) {
    size_scale_ *= 0.5f;
    c.set(Flag::RESTORE, !best);
  }
  const bool first = ascents_++ == 0, switched = step.size * size_scale_ <= plan.later.size;
  c.move = int(Move::ASCEND);
  c.step = int(step_) + 1;
  c.rule = int(first ? Rule::PLAIN : switched ? plan.later.rule : plan.rule);
  c.beta_scale = plan.beta_scale;
  c.beta_floor = plan.beta_floor;
  c.inertia = first ? 0.0f : switched ? plan.later.inertia : plan.inertia;
  c.size = step.size * size_scale_ * c.eps;
  c.radius = step.radius * c.eps;
  c.shrink = step.shrink * c.eps;
  c.noise = step.noise * c.eps;
  c.set(Flag::SNAPSHOT, best && plan.has_checkpoints);
  c.set(Flag::REMEMBER, plan.rule != Rule::PLAIN || plan.later.rule != Rule::PLAIN);
  c.set(Flag::TRAIL, plan.inertia != 0 || plan.later.inertia != 0);
  c.set(Flag::PROBE, step.probe);
  if (step.probe) stage_ = Stage::PROBE;
  else advance();
}

void Progress::advance() {
  stage_ = ++step_ < run_.plan->steps.size() ? Stage::GRADIENT : Stage::OVER;
}

}  // namespace robfast
