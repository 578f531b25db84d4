"""The race on a proxy's scores. A proxy only points the way, so its runs go on past its own
boundary, to its worst point. Any step on which the user's model is fooled ends them."""

import math
from operator import attrgetter

from robfast.attacks.race import queries
from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import Effort, Round
from robfast.attacks.run import Move, Sample, Search

OPENING = Annealing(4, size=1.5, soft=0.6, noise=0, start=Move.CLEAN)
CLIMB = Annealing(32, size=1, soft=0.6, noise=0, momentum=0.6)
# The defence and its proxy differ most at the boundary, so many points near the top are tried.
RESTARTS = (
    Annealing(40, size=0.5, soft=0.3, noise=0.3, momentum=0.8),
    Annealing(30, soft=0.6, noise=2, start=Move.BALL, finish=10),
)
ROUNDS = (  # a short run on a rugged proxy says little of its gap
    Round(gap=math.inf, slack=0, candidates=3, runs=(CLIMB,)),
    Round(gap=0.5, slack=0, candidates=1, runs=RESTARTS, repeats=2),
)


def rounds_of(effort: Effort) -> list[Round]:
    climbing, restarting = ROUNDS
    if effort.length < 1:
        return [climbing]
    return [climbing, restarting._replace(repeats=round(effort.length * restarting.repeats))]


def climb(candidates: Candidates, targets: list[int], rounds: list[Round]) -> Search:
    yield from candidates.attempt(candidates.enter(targets), [OPENING])
    yield from candidates.halve(rounds, roughness=0)


def search(sample: Sample, targets: list[int], effort: Effort) -> Search:
    candidates = Candidates(sample)
    yield from climb(candidates, targets, rounds_of(effort))
    if candidates.gap <= ROUNDS[-1].gap:
        best = max(candidates.remaining, key=attrgetter("loss"))
        yield from queries.finish(best.shelf, -candidates.lowest_margin, unsquashed=False)
