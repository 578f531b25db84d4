"""The attacks, and the names that stand for them."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeAlias

from robfast.attacks.acg import ACG
from robfast.attacks.apgd import APGD
from robfast.attacks.closest import Closest
from robfast.attacks.cr import CR
from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.pgd import FGSM, PGD
from robfast.attacks.race import Race
from robfast.attacks.race.masking import LastResort
from robfast.attacks.rays import RayS
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.core.errors import InputError
from robfast.core.norms import NORMS
from robfast.core.settings import choose

AttackSpec: TypeAlias = str | Attack | Sequence[str | Attack]

BY_NAME: dict[str, list[Attack]] = {
    "race": [Race()],
    "cr": [CR()],
    "acg": [ACG()],
    "apgd-ce": [APGD()],
    "apgd-t": [APGD(loss="dlr-t")],
    "fgsm": [FGSM()],
    "pgd": [PGD()],
    "square": [Square()],
    "rays": [RayS()],
    "fab": [UntargetedFAB()],
    "fab-t": [FAB()],
}


def autoattack(norm: str) -> list[Attack]:
    """AutoAttack's standard cascade."""
    runs, targets = (5, 5) if norm == "L1" else (1, 9)
    return [APGD(runs=runs), APGD(loss="dlr-t", targets=targets), FAB(), Square()]


BY_NAME["autoattack"] = autoattack("Linf")


def cascade(spec: AttackSpec, effort: str | None = None, norm: str = "Linf") -> list[Attack]:
    """The attacks to run on each sample, in order, until one breaks it."""
    parts = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not parts:
        raise InputError("the list of attacks is empty; name at least one")
    attacks, by_name = list[Attack](), BY_NAME | {"autoattack": autoattack(norm)}
    for part in chain(*(part.split(",") if isinstance(part, str) else [part] for part in parts)):
        attacks += [part] if isinstance(part, Attack) else choose("attack", str(part), by_name)
    for attack in attacks:
        if norm not in attack.norms and (norm in NORMS or set(attack.norms) != set(NORMS)):
            raise InputError(
                f"the attack {attack.name} has no {norm} form, only {' and '.join(attack.norms)}; "
                "use another, such as the default"
            )
    if effort is None:
        return attacks
    if not any(isinstance(attack, Race) for attack in attacks):
        raise InputError("effort is a setting of the race attack; leave it out, or add 'race'")
    return [Race(effort=effort) if isinstance(attack, Race) else attack for attack in attacks]


def without_gradients(attacks: Sequence[Attack]) -> list[Attack]:
    """The race turns to Square by itself, and FAB cannot start without a slope."""
    kept = [attack for attack in attacks if not isinstance(attack, FAB | UntargetedFAB)]
    if any(isinstance(attack, Race | Closest) for attack in kept):
        return kept
    if all(isinstance(attack, RayS) for attack in attacks):
        return kept
    if any(isinstance(attack, Square) for attack in kept):
        needs_none = all(isinstance(attack, Square) for attack in attacks)
        return [
            LastResort(queries=a.queries) if isinstance(a, Square) and not needs_none else a
            for a in kept
        ]
    return [*kept, LastResort()]
