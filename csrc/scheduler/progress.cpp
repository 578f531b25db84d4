#include "progress.h"

#include <algorithm>
#include <cmath>

#include "../philox.h"

namespace robfast {

Progress::Progress(Run run, Command common, int label, const Problem& problem)
    : run_(std::move(run)),
      common_(common),
      problem_(problem),
      label_(label),
      radius_(run_.radius) {
  if (run_.plan->squares) stage_ = Stage::PROBE;
  common_.shelf = run_.shelf;
  common_.origin = run_.origin;
}

Command Progress::next_command() const {
  Command command = common_;
  command.eps = radius_ * problem_.eps;
  return command;
}

// How far a step in a ball of this radius reaches. In L1 the pixel range may be the limit.
float Progress::reach(float radius) const {
  const float eps = radius * problem_.eps;
  return problem_.norm == Norm::L1 ? std::min(eps, problem_.high - problem_.low) : eps;
}

// An activation's input moves in proportion to the perturbation's L2 length, so the calibrated
// width is rescaled to the run's radius.
float Progress::width() const {
  const float soft = stage_ == Stage::GRADIENT ? run_.plan->steps[step_].soft : 0;
  if (soft == 0 || problem_.calibrated == 0 || radius_ == problem_.calibrated) return soft;
  const float calibrated = problem_.calibrated;
  return soft * std::sqrt(radius_ / calibrated * reach(radius_) / reach(calibrated));
}

int Progress::target() const {
  if (run_.plan->boundary != Boundary::NEAREST) return run_.target;
  return rivals_seen_ + (rivals_seen_ >= label_);
}

Command Progress::start() const {
  Command command = next_command();
  command.move = int(run_.plan->start);
  command.set(Flag::PROBE, stage_ == Stage::PROBE);
  return command;
}

float Progress::margin(Judge judge, const float* logits) const {
  if (judge == Judge::NONE) return INFINITE;
  if (judge == Judge::TARGET) return logits[label_] - logits[run_.target];
  float rival = -INFINITE;
  for (int c = 0; c < problem_.classes; ++c)
    if (c != label_) rival = std::max(rival, logits[c]);
  return logits[label_] - rival;
}

// The first point is the best even with a NaN loss, so that there is a snapshot to restore.
bool Progress::improves(float loss) {
  if (!(loss > outcome_.loss || outcome_.logits.empty())) return false;
  if (!std::isnan(loss)) outcome_.loss = loss;
  outcome_.logits = outcome_.last_logits;
  outcome_.radius = radius_;
  return true;
}

// What ranks a run's points: the loss or, if the radius adapts, minus the estimated distance to the
// boundary. Long extrapolations are penalised, so that a point near the boundary ranks higher.
float Progress::score(float loss) const {
  if (!run_.plan->tracks) return loss;
  const float off = slope_ > 0 && slope_ < INFINITE ? loss / slope_ : loss > 0 ? 0 : loss * 1e6f;
  return -radius_ * (1 - (off > 0 ? std::min(off / 2, 0.02f) : 2 * off - 8 * off * off));
}

// A damped Newton step on the radius, towards a loss of 0.
void Progress::track(float loss) {
  const Step& step = run_.plan->steps[step_];
  const float off = loss / (slope_ > 0 ? slope_ : 0);
  if (ascents_ == 0 || std::isnan(off)) return;
  const float most = 1 + step.track;
  const float factor = std::clamp(1 - 0.8f * off, 1 / most, most) * (1 + step.grow);
  radius_ = std::clamp(radius_ * factor, 1e-12f, 1.0f);
}

std::pair<Command, float> Progress::observe(const float* logits, float loss, bool valid,
                                            float doubt) {
  if (!valid) loss = NAN;
  const Plan& plan = *run_.plan;
  if (passes_ == 0) first_loss_ = loss;
  if (passes_++ == 1) outcome_.delivered = loss - first_loss_;
  const bool probed = stage_ == Stage::PROBE;
  const Judge judge = probed ? Judge::MARGIN : plan.steps[step_].judge;
  const float seen = valid ? margin(judge, logits) : INFINITE;
  // FAB's points are not held to the ball. The factor allows for the error of a measured length.
  const bool is_inside = length_ <= problem_.eps * (1 - 0x1p-18f);
  const float judged = is_inside ? seen : INFINITE;
  const bool is_in_doubt = std::fabs(judged) < doubt;
  outcome_.margin = std::min(outcome_.margin, is_in_doubt ? doubt : judged);
  // Checkpoints need the order of the run's own points, and no other run's point competes.
  const float discount = is_in_doubt && !plan.has_checkpoints ? doubt - judged : 0;
  outcome_.last_logits.assign(logits, logits + problem_.classes);
  const bool best = judge != Judge::NONE && is_inside && improves(score(loss - discount));
  if (plan.tracks && !probed) track(loss);

  Command command = next_command();
  command.set(Flag::FROM_PROBE, probed);
  command.set(Flag::SAVE, best && outcome_.loss >= run_.beat);
  if (plan.squares) propose(command, best);
  else if (probed) {
    if (plan.boundary != Boundary::NONE && seen < 0) {
      command.move = int(Move::SHRINK);
      command.size = 1 - plan.steps[step_].shrink;
    }
    advance();
  } else if (plan.boundary != Boundary::NONE) seek_boundary(command, loss);
  else if (loss < plan.steps[step_].drop_below) stage_ = Stage::OVER;
  else ascend(command, loss, best);
  return {command, judged};
}

// Stats arrive one engine step late. If a new run has taken the run slot, they are not its own.
void Progress::absorb(const float* stats) {
  if (ascents_ == 0) return;
  slope_ = stats[column(Measure::SLOPE)];
  support_ = stats[column(Measure::SUPPORT)];
  length_ = stats[column(Measure::LENGTH)];
  if (ascents_ == 1) outcome_.promised = stats[column(Stat::GAIN)];
  if (ascents_ == 1) outcome_.has_promise = run_.plan->steps[0].size > 0;
  if (ascents_ == 2) outcome_.bend = 1 - stats[column(Stat::COSINE)];
}

void Progress::propose(Command& c, bool best) {
  if (step_ == run_.plan->steps.size()) {
    stage_ = Stage::OVER;
    return;
  }
  const double area = double(run_.plan->steps[step_++].size) * c.height * c.width;
  const bool has_lobes = problem_.norm != Norm::LINF;  // which take an odd side, of 3 or more
  const auto side = [has_lobes](double exact, int most) {
    const int rounded = int(std::clamp(exact + 0.5, 1., 1. * most));
    return has_lobes ? std::min(std::max(rounded, 3) | 1, most) : rounded;
  };
  const int rows = side(std::sqrt(area), c.height);
  const int columns = side(std::max(std::sqrt(area), area / c.height), c.width);
  c.move = int(Move::SQUARE);
  c.step = int(step_);
  c.set(Flag::ACCEPT, best);
  // Pixel noise never uses the counter ~0, so the window's place is independent of it.
  const Words place =
      philox(problem_.seed, {~0u, uint32_t(c.step), uint32_t(c.run), uint32_t(c.sample)});
  c.top = int(place.a % uint32_t(c.height - rows + 1));
  c.left = int(place.b % uint32_t(c.width - columns + 1));
  c.bottom = c.top + rows;
  c.right = c.left + columns;
  c.emptied_top = int(place.c % uint32_t(c.height - rows + 1));
  c.emptied_left = int(place.d % uint32_t(c.width - columns + 1));
  c.set(Flag::TURN, place.a >> 31);
}

// For the nearest boundary, each wrong class gets a pass at the same point before the step.
void Progress::seek_boundary(Command& c, float loss) {
  const Plan& plan = *run_.plan;
  c.move = int(Move::LINEARISE);
  c.loss = loss;
  c.set(Flag::NEAREST, rivals_seen_ > 0);
  if (plan.boundary == Boundary::NEAREST && ++rivals_seen_ < problem_.classes - 1) return;
  rivals_seen_ = 0;
  ++ascents_;
  c.move = int(Move::BOUNDARY);
  c.size = plan.steps[step_].size;
  c.inertia = plan.inertia;
  stage_ = Stage::PROBE;
}

void Progress::ascend(Command& c, float loss, bool best) {
  const Plan& plan = *run_.plan;
  const Step& step = plan.steps[step_];
  if (plan.sparse) {
    if (best) sparsity_.improve(support_);
    c.set(Flag::RESTORE, step.checkpoint && sparsity_.adapt(size_scale_) && !best);
    c.set(Flag::SPARSE);
    c.support = sparsity_.moving();
  } else if (checkpoints_.observe(loss, outcome_.loss, step.checkpoint)) {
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
  c.size = step.size * size_scale_ * (plan.sparse ? c.eps : reach(radius_));
  c.radius = step.radius * c.eps;
  c.shrink = step.shrink * c.eps;
  c.noise = step.noise * reach(radius_);
  c.set(Flag::SLOPE, plan.tracks);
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
