"""The gradient-masking check: does a step's loss rise as its gradient promised?"""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import cache

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.rays import RayS
from robfast.attacks.run import Move, Note, Outcome, Plan, Run, Sample, Search
from robfast.attacks.square import Square, square_plan
from robfast.core import losses
from robfast.core.verdict import ROUNDING

FIRST_QUERIES = 50  # that show whether the scores move at all
QUERIES_AFTER_PROXIES = 1000


def trial_plan(size: float) -> Plan:
    """One step on the true gradient, in full precision, from a random point."""
    schedule = Annealing(1, size=size, noise=0, start=Move.BALL)
    return replace(annealing_plan(schedule, has_soft_slopes=False), exact=True)


TRIALS = [trial_plan(size) for size in (1 / 2, 1 / 4, 1 / 8, 1 / 32)]


def kept_promise(outcome: Outcome, factor: float, scale: float) -> bool:
    """Whether the rise is within a factor of the promise. `scale` is the size of the logits."""
    promised = outcome.promised
    delivered = outcome.delivered
    if not 0 < promised < math.inf:
        return False
    too_small_to_tell = max(promised, abs(delivered)) < ROUNDING * scale
    return too_small_to_tell or 1 / factor < delivered / promised < factor


def diagnose(
    target: int, scale: float, first_shelf: int
) -> Generator[list[Run], list[Outcome], Note | None]:
    """What is wrong with the gradients, or None if one short step from a random point is as
    promised. A healthy model may be flat at the clean image, or bend within a whole step."""
    outcomes = yield [Run(plan, target, shelf) for shelf, plan in enumerate(TRIALS, first_shelf)]
    if any(kept_promise(outcome, factor=3, scale=scale) for outcome in outcomes):
        return None
    if not all(math.isfinite(outcome.promised) for outcome in outcomes):
        return Note.NONFINITE_GRADIENT
    if all(outcome.promised == 0 for outcome in outcomes):
        return Note.NO_GRADIENT
    return Note.MISLEADING_GRADIENT


@cache
def fallback_plan(queries: int) -> Plan:
    pace = Square.queries / queries if queries > FIRST_QUERIES else 1
    return square_plan(queries, losses.margin, pace, unsquashed=True)


def fall_back(sample: Sample) -> Search:
    """Square; or in L∞, if the scores do not move at all, an attack that needs only the class."""
    queries = QUERIES_AFTER_PROXIES if sample.had_proxies else Square.queries
    if sample.norm == "Linf":
        (outcome,) = yield [Run(fallback_plan(FIRST_QUERIES))]
        if outcome.logits == outcome.last_logits == sample.logits:
            sample.notes.add(Note.LABELS_ONLY)
            yield from RayS(queries=queries).search(sample)
            return
    yield [Run(fallback_plan(queries))]


class LastResort(Square):
    """Follows gradient attacks on a model that has no gradient at all."""

    name = "square"

    def search(self, sample: Sample) -> Search:
        sample.notes.add(Note.NO_GRADIENT)
        yield from super().search(sample)
