"""The race for a task in which the worst point matters, and not only a first success. No sample is
settled early, so each gets about the same passes."""

from collections.abc import Generator, Sequence
from functools import partial

from robfast.attacks.race import radii
from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import LONG_WIDE, POLISH, RESTARTS, VERTEX, Effort
from robfast.attacks.run import Move, Outcome, Run, Sample, Search

OPTIMISM = 2.5  # a target is opened if so many times the gain expected of it would lead
WAVES = 4  # of targets that are opened together
KEPT = 3  # candidates that stay from one wave to the next
# From a random point, since a distance from the clean output has no gradient there.
ANNEAL = Annealing(0, size=2, soft=0.3, noise=0, start=Move.BALL, momentum=0.5)
# A network without kinks has no soft slopes to smooth it, and gains from a relaxed ball.
SMOOTH_ANNEAL = ANNEAL._replace(size=3, momentum=0.65, relaxation=0.1, is_geometric=True)
STEPS = 96  # of the main run, at the standard effort
COUNTING_STEPS = 47  # a count, such as of wrong pixels, gains no more from a longer run
NEAR = 0.03  # a gap at which a sample's verdict is worth further restarts
FAIRLY_NEAR = 0.2  # and at which it is worth fresh starts, for another local maximum
FRESH_STARTS = 8
FRESH_STEPS = 12


def open_targets(
    candidates: Candidates, targets: Sequence[int], wave_size: int
) -> Generator[list[Run], list[Outcome], None]:
    """One true step for each target that may prove the worst, the most promising first."""
    sample = candidates.sample
    yield from candidates.attempt(candidates.enter(targets[:1]), [VERTEX])
    waiting = list(targets[1:])
    gain_per_spread = 0.0
    for _ in range(WAVES):
        for candidate in candidates.remaining:
            hoped_gain = OPTIMISM * candidate.gain / sample.spreads[candidate.target]
            gain_per_spread = max(gain_per_spread, hoped_gain)
        hoped_scores = {
            target: sample.scores[target] + gain_per_spread * sample.spreads[target]
            for target in waiting
        }
        best_loss = max(candidate.loss for candidate in candidates.remaining)
        best_score = best_loss + sample.scores[sample.label]
        promising = [target for target in waiting if hoped_scores[target] >= best_score]
        promising.sort(key=lambda target: hoped_scores[target])
        entering = promising[-wave_size:]
        waiting = promising[:-wave_size]
        candidates.keep_best(KEPT)
        yield from candidates.attempt(candidates.enter(entering), [VERTEX])


def main_runs(sample: Sample, effort: Effort) -> list[Annealing]:
    """For the best target. A longer effort gets up to twice the steps, and three runs."""
    if sample.norm == "L1":
        schedule = LONG_WIDE
    elif sample.has_kinks:
        schedule = ANNEAL
    else:
        schedule = SMOOTH_ANNEAL
    usual_steps = COUNTING_STEPS if sample.has_counted_scores else STEPS
    steps = round(usual_steps * min(effort.length, 2))
    count = 3 if effort.length > 1 else 1
    return [schedule._replace(steps=steps, finish=0)] * count


def race(candidates: Candidates, effort: Effort) -> Search:
    sample = candidates.sample
    yield from open_targets(candidates, sample.rivals(sample.scores), wave_size=effort.targets)
    if len(candidates.remaining) > 1:
        candidates.keep_best(KEPT)
        yield from candidates.attempt(candidates.remaining, POLISH)
    candidates.keep_best(1)
    yield from candidates.attempt(candidates.remaining, main_runs(sample, effort))
    if not sample.has_verdict:
        return
    if 0 <= candidates.gap < FAIRLY_NEAR and effort.length >= 1:
        fresh_start = main_runs(sample, effort)[0]._replace(steps=FRESH_STEPS)
        yield from candidates.attempt(candidates.remaining, [fresh_start] * FRESH_STARTS)
    if 0 <= candidates.gap < NEAR:
        yield from candidates.attempt(candidates.remaining, RESTARTS)


def search(sample: Sample, effort: Effort) -> Search:
    candidates = Candidates(sample)
    yield from race(candidates, effort)
    yield from radii.descend(partial(race, effort=effort), candidates)
