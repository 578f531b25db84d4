"""The attacks, and the names that stand for them."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain
from typing import TypeAlias

from robfast.attacks.acg import ACG
from robfast.attacks.apgd import APGD
from robfast.attacks.cr import CR
from robfast.attacks.fab import FAB
from robfast.attacks.pgd import PGD
from robfast.attacks.race import Race
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.core.errors import InputError
from robfast.core.settings import choose

AttackSpec: TypeAlias = str | Attack | Sequence[str | Attack]

BY_NAME: dict[str, list[Attack]] = {
    "race": [Race()],
    "cr": [CR()],
    "acg": [ACG()],
    "apgd-ce": [APGD()],
    "apgd-t": [APGD(loss="dlr-t")],
    "pgd": [PGD()],
    "square": [Square()],
    "fab-t": [FAB()],
}
BY_NAME["autoattack"] = [BY_NAME[name][0] for name in ("apgd-ce", "apgd-t", "fab-t", "square")]


def cascade(spec: AttackSpec, effort: str | None = None) -> list[Attack]:
    """The attacks to run on each sample, in order, until one breaks it."""
    parts = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not parts:
        raise InputError("the list of attacks is empty; name at least one")
    attacks: list[Attack] = []
    for part in chain(*(part.split(",") if isinstance(part, str) else [part] for part in parts)):
        attacks += [part] if isinstance(part, Attack) else choose("attack", str(part), BY_NAME)
    if any(isinstance(attack, FAB) for attack in attacks) and find_spec("pyautoattack") is None:
        raise InputError(
            "FAB-T, a part of autoattack, needs robfast's `autoattack` extra: "
            "pip install pyautoattack"
        )
    if effort is None:
        return attacks
    if not any(isinstance(attack, Race) for attack in attacks):
        raise InputError("effort is a setting of the race attack; leave it out, or add 'race'")
    return [Race(effort=effort) if isinstance(attack, Race) else attack for attack in attacks]
