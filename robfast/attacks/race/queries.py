"""Queries that finish a sample whose gradient is only an approximation, while they gain."""

from functools import cache

from robfast.attacks.run import Move, Plan, Run, Search, Step
from robfast.core import losses

ROUNDS = (64, 128, 256, 512, 1024, 1024, 2048)  # queries in each
AREAS = (1 / 64, 1 / 256, 1 / 32, 1 / 1024, 1 / 128)  # of the windows, in turn
PATIENCE = 5  # a round follows if the margin left is less than so many times the recent gain


@cache
def round_plan(queries: int, unsquashed: bool) -> Plan:
    steps = [Step(AREAS[i % len(AREAS)]) for i in range(queries)]
    return Plan(steps, losses.margin, Move.SHELF, squares=True, unsquashed=unsquashed)


def finish(shelf: int, loss: float, unsquashed: bool = True) -> Search:
    """From the point on this shelf, which has this loss."""
    loss_two_rounds_ago = loss
    loss_one_round_ago = loss
    for queries in ROUNDS:
        (outcome,) = yield [Run(round_plan(queries, unsquashed), shelf=shelf, origin=shelf)]
        margin_left = -outcome.loss
        recent_gain = outcome.loss - loss_two_rounds_ago
        if margin_left >= PATIENCE * recent_gain:
            return
        loss_two_rounds_ago = loss_one_round_ago
        loss_one_round_ago = outcome.loss
