"""What the race spends at each effort. docs/race.md explains the terms."""

from typing import NamedTuple

from robfast.attacks.cooling import Cooling
from robfast.attacks.run import Move


class Heat(NamedTuple):
    """The closest `arms` arms with a gap below `gap + slack · roughness` get all of the `runs`."""

    gap: float
    slack: float
    arms: int
    runs: tuple[Cooling, ...]


class Effort(NamedTuple):
    targets: int  # the highest wrong classes that may become arms
    reach: float  # a target is opened if its clean margin is within this many of the largest gain
    heats: tuple[Heat, ...]
    audited: float  # the share of the samples given up on
    usual_gradients: int


def relaxed(steps: int, start: Move = Move.SHELF) -> Cooling:
    return Cooling(steps, relaxation=0.25, start=start)


def shaken(steps: int, start: Move = Move.SHELF) -> Cooling:
    return Cooling(steps, start=start)


def stirred(steps: int) -> Cooling:
    """Noise drowns the steps until late, so a long memory of gradients decides where it ends."""
    return Cooling(steps, size=1.5, noise=3.5, start=Move.BALL, momentum=0.85, noisy_share=0.8)


def mixed(steps: int) -> tuple[Cooling, ...]:
    return relaxed(steps), relaxed(steps, Move.BALL), shaken(steps, Move.BALL)


# The first heat of every effort: it has no noise, so its bend measures the model.
POLISH = Cooling(4, size=0.8, noise=0)

EFFORTS = {
    "fast": Effort(
        targets=9,
        reach=1.5,
        heats=(Heat(0.15, 0.7, 2, (POLISH,)), Heat(0.02, 0.2, 1, (relaxed(16),))),
        audited=1 / 100,
        usual_gradients=6,
    ),
    "standard": Effort(
        targets=9,
        reach=2,
        heats=(
            Heat(0.25, 1.2, 4, (POLISH,)),
            Heat(0.05, 0.45, 3, (relaxed(16),)),
            Heat(0.01, 0.25, 2, (shaken(32),)),
            Heat(0.015, 0.1, 2, mixed(50)),
        ),
        audited=1 / 50,
        usual_gradients=12,
    ),
    "thorough": Effort(
        targets=20,
        reach=6,
        heats=(
            Heat(0.6, 2, 9, (POLISH,)),
            Heat(0.2, 0.8, 5, (shaken(16),)),
            Heat(0.06, 0.45, 3, (relaxed(40), stirred(40))),
            Heat(0.025, 0.12, 2, (*mixed(80), stirred(80))),
            Heat(0.008, 0.04, 2, (relaxed(300), stirred(300), stirred(300))),
            Heat(0.002, 0.015, 1, (relaxed(300, Move.BALL), *[stirred(300)] * 7)),
        ),
        audited=1 / 25,
        usual_gradients=45,
    ),
}
