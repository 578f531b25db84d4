"""The attacks, and the names that stand for them."""

from collections.abc import Sequence
from typing import TypeAlias

from robfast.attacks.acg import ACG
from robfast.attacks.apgd import APGD
from robfast.attacks.cr import CR
from robfast.attacks.pgd import PGD
from robfast.attacks.run import Attack
from robfast.attacks.settings import choose
from robfast.errors import InputError

AttackSpec: TypeAlias = str | Attack | Sequence[str | Attack]

BY_NAME: dict[str, Attack] = {
    "cr": CR(),
    "acg": ACG(),
    "apgd-ce": APGD(),
    "apgd-t": APGD(loss="dlr-t"),
    "pgd": PGD(),
}


def cascade(spec: AttackSpec) -> list[Attack]:
    """The attacks to run on each sample, in order, until one breaks it."""
    parts = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not parts:
        raise InputError("the list of attacks is empty; name at least one")
    return [p if isinstance(p, Attack) else choose("attack", str(p), BY_NAME) for p in parts]
