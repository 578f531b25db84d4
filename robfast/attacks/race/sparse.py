"""The race where a few pixels may change freely: in L0, and for a patch.

Each target first gets the step that is exact for a linear model. Beyond that, L0 races targets
(pixels.py), and a patch races its positions (patch.py).
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from robfast.attacks.race import graded, masking, patch, pixels
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import VERTEX, Effort
from robfast.attacks.run import Move, Note, Sample, Search

NORMS = {"L0": pixels.SHELVES, "patch": patch.WAVE}  # with the shelves that each needs
# A distance from the clean output has no gradient at the clean image.
RANDOM_VERTEX = VERTEX._replace(start=Move.BALL)


def search(sample: Sample, targets: Sequence[int], effort: Effort) -> Search:
    candidates = Candidates(sample)
    if sample.is_graded:
        yield from graded.open_targets(candidates, sample.rivals(sample.scores), effort.targets)
        outcomes = yield from candidates.attempt(candidates.remaining, [RANDOM_VERTEX])
    else:
        outcomes = yield from candidates.attempt(candidates.enter(targets), [VERTEX])
    if not any(0 < outcome.promised < math.inf for outcome in outcomes):
        sample.notes.add(Note.NO_GRADIENT)
        yield from masking.fall_back(sample)
    elif sample.norm == "L0":
        yield from pixels.search(candidates, effort)
    else:
        best_first = sorted(candidates.remaining, key=attrgetter("loss"), reverse=True)
        yield from patch.search(sample, [candidate.target for candidate in best_first], effort)
