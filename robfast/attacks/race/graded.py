"""The race for a task in which the worst point matters, and not only a first success. No sample is
settled early, so each gets about the same passes."""

from collections.abc import Generator, Sequence
from itertools import product

from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import LONG_WIDE, POLISH, RESTARTS, VERTEX, Effort
from robfast.attacks.run import Move, Outcome, Run, Sample, Search

OPTIMISM = 2.5  # a target is opened if so many times the gain expected of it would lead
WAVES = 4
KEPT = 3
# From a random point, since a distance from the clean output has no gradient there.
ANNEAL = Annealing(0, size=2, soft=0.3, noise=0, start=Move.BALL, momentum=0.5)
# A network without kinks has no soft slopes to smooth it, and gains from a relaxed ball.
SMOOTH_ANNEAL = ANNEAL._replace(size=3, momentum=0.65, relaxation=0.1)
STEPS = 47
NEAR = 0.03  # a gap at which a sample's verdict is worth further restarts


def open_targets(
    candidates: Candidates, targets: Sequence[int], wave: int
) -> Generator[list[Run], list[Outcome], None]:
    """One true step for each target that may prove the worst, the most promising first."""
    sample = candidates.sample
    yield from candidates.attempt(candidates.enter(targets[:1]), [VERTEX])
    waiting, rate = list(targets[1:]), 0.0
    for _ in range(WAVES):
        opened = candidates.remaining
        rate = max(rate, *(OPTIMISM * c.gain / sample.spreads[c.target] for c in opened))
        hopes = {t: sample.scores[t] + rate * sample.spreads[t] for t in waiting}
        best = max(c.loss for c in opened) + sample.scores[sample.label]
        waiting = sorted((t for t in waiting if hopes[t] >= best), key=hopes.__getitem__)
        entering, waiting = waiting[-wave:], waiting[:-wave]
        candidates.keep_best(KEPT)
        yield from candidates.attempt(candidates.enter(entering), [VERTEX])


def search(sample: Sample, effort: Effort) -> Search:
    candidates, targets = Candidates(sample), sample.rivals(sample.scores)

    yield from open_targets(candidates, targets, effort.targets)
    if len(candidates.remaining) > 1:
        candidates.keep_best(KEPT)
        yield from candidates.attempt(candidates.remaining, POLISH)
    candidates.keep_best(1)
    steps = round(STEPS * min(effort.length, 2))
    anneal = LONG_WIDE if sample.norm == "L1" else ANNEAL if sample.has_kinks else SMOOTH_ANNEAL
    anneal = anneal._replace(steps=steps, finish=0)
    runs = [anneal] * (1 + 2 * (effort.length > 1))
    yield from candidates.run(list(product(candidates.remaining, runs)))
    if 0 <= candidates.gap < NEAR:
        yield from candidates.attempt(candidates.remaining, RESTARTS)
