"""Square Attack (Andriushchenko et al., ECCV 2020): a random search that needs no gradient."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from robfast.attacks.run import Attack, Move, Note, Plan, Run, Sample, Search, Step
from robfast.core import losses
from robfast.core.settings import check_counts

FIRST_AREA = 0.8  # of the image, as in AutoAttack
HALVED_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def square_plan(
    queries: int, loss: losses.Loss, pace: float = 1.0, unsquashed: bool = False
) -> Plan:
    """`pace` speeds up the shrinking of the windows, to fit a short run."""
    areas = (FIRST_AREA / 2 ** bisect_left(HALVED_AFTER, i * pace) for i in range(queries))
    return Plan(
        [Step(area) for area in areas], loss, Move.STRIPES, squares=True, unsquashed=unsquashed
    )


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """Random search over square windows, which needs no gradient."""

    queries: int = 5000

    def __post_init__(self) -> None:
        check_counts(queries=self.queries)

    @cached_property
    def plan(self) -> Plan:
        return square_plan(self.queries, losses.margin)

    @property
    def has_one_loss(self) -> bool:
        return True

    def search(self, sample: Sample) -> Search:
        (outcome,) = yield [Run(self.plan)]
        if outcome.logits == outcome.last_logits == sample.logits:
            sample.notes.add(Note.CONSTANT_SCORES)
