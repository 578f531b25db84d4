"""An attack as data, for a job's spec."""

import math
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from robfast.attacks.run import Attack
from robfast.core.job_spec import StoredAttack


def plain(setting: Any) -> Any:
    return setting.item() if isinstance(setting, np.generic) else setting


def described(attack: Attack) -> StoredAttack:
    """Of the caller's own attack only its repr is known, as its settings may be anything."""
    is_built_in = type(attack).__module__.startswith("robfast.")
    if not (is_built_in and is_dataclass(attack)):
        return StoredAttack(repr(attack))
    names = [field.name for field in fields(attack) if field.repr]
    settings = {name: plain(getattr(attack, name)) for name in names}
    return StoredAttack(repr(attack), type(attack).__name__, settings)


def joint_revision(attacks: Iterable[Attack]) -> int:
    """Small enough for any reader of JSON."""
    return math.prod(attack.revision for attack in attacks) % 2**53
