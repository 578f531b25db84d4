"""The attacks of an audit's rows."""

from dataclasses import dataclass, replace
from functools import cached_property

from robfast.attacks import BY_NAME, autoattack
from robfast.attacks.access import PacedSquare
from robfast.attacks.apgd import APGD
from robfast.attacks.race.efforts import EFFORTS
from robfast.attacks.run import Attack, Move, Plan, Run, Sample, Search, Step
from robfast.attacks.square import Square
from robfast.core import losses
from robfast.core.job_spec import StoredAttack
from robfast.core.settings import MOST_STEPS

KINDS: dict[str, type[Attack]] = {
    type(attack).__name__: type(attack) for attacks in BY_NAME.values() for attack in attacks
} | {"PacedSquare": PacedSquare}
RAND: list[Attack] = [APGD(), APGD(loss="dlr")]  # each pass averages over 20 draws


@dataclass(frozen=True, kw_only=True)
class RandomPoints(Square):
    """Each run is a random point far out in the ball, and that point with a random window."""

    name = "random points"

    @cached_property
    def plan(self) -> Plan:
        return Plan([Step(0.5)], losses.margin, Move.SURFACE, squares=True)

    @property
    def draws(self) -> int:
        return 4

    def search(self, sample: Sample) -> Search:
        for _ in range(self.queries // 2):
            yield [Run(self.plan)]


def reference_attack(norm: str, classes: int, is_random: bool) -> tuple[str, list[Attack]]:
    """AutoAttack for this model, and its name."""
    title = "AutoAttack"
    attacks = autoattack(norm)
    if is_random:
        title = "AutoAttack's rand version"
        attacks = RAND
    if all(attack.classes_needed <= classes for attack in attacks):
        return title, attacks
    return f"{title} (with the margin for DLR)", [without_dlr(attack) for attack in attacks]


def without_dlr(attack: Attack) -> Attack:
    if isinstance(attack, APGD):
        return replace(attack, loss=attack.loss.replace("dlr", "margin"))
    return attack


def rebuilt(stored: StoredAttack) -> Attack:
    return KINDS[str(stored.kind)](**stored.settings)


def with_more_effort(stored: StoredAttack) -> Attack:
    """The race at its next effort, if it has one, and any other attack at twice the length."""
    settings = dict(stored.settings)
    if "effort" in settings:
        efforts = list(EFFORTS)
        settings["effort"] = efforts[min(efforts.index(settings["effort"]) + 1, len(efforts) - 1)]
    for length in settings.keys() & {"steps", "queries"}:
        settings[length] = min(2 * settings[length], MOST_STEPS)
    return KINDS[str(stored.kind)](**settings)
