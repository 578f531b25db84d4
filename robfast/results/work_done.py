"""Which attacks did a job's work. Its identity says only which were asked for."""

import re
from typing import Any

from robfast.attacks.access import RESERVED
from robfast.attacks.square import Square
from robfast.results.findings import MASKING
from robfast.results.store import Store

ATTACK_TITLES = {name: name for name in ("ACG", "APGD", "CR", "FGSM", "PGD", "RayS", "Square")} | {
    "FAB": "targeted FAB",
    "UntargetedFAB": "untargeted FAB",
    "PacedSquare": "Square on scores",
}
THEN = " → "


def query_budget(attack: str) -> str | None:
    """Of a query attack as it is stored, with the queries that it leaves for its checks."""
    found = re.fullmatch(rf"({'|'.join(RESERVED)})\(queries=(\d+)\b.*", attack)
    return found and f"at most {int(found[2]) + RESERVED[found[1]]:,} queries per image"


def in_words(attack: str) -> str:
    """An attack as it is stored, for people to read. A user's own stays as it describes itself."""
    if race := re.fullmatch(r"Race\(effort='(\w+)'\)", attack):
        return f"race, {race[1]} effort"
    name, _, settings = attack.partition("(")
    if name not in ATTACK_TITLES:
        return attack
    if budget := query_budget(attack):
        return f"{ATTACK_TITLES[name]} ({budget})"
    return f"{ATTACK_TITLES[name]} ({settings}".translate(str.maketrans("=_", "  ", "'"))


def cascade_of(identity: dict[str, Any]) -> list[str]:
    """With the attacks of any earlier result. One search that went through several radii is one."""
    if not (earlier := identity.get("survivors_of")):
        return list(identity["attacks"])
    is_one = earlier["attacks"] == identity["attacks"] and earlier["eps"] != identity["eps"]
    return cascade_of(earlier) + ([] if is_one else identity["attacks"])


def fitted_cascade(run: Store) -> tuple[str, ...]:
    """On a model without a gradient, FAB is dropped and Square may be added."""
    own, names = run.identity["attacks"], run.fact("attack_names")
    earlier = cascade_of(run.identity)[: -len(own)]
    if names:
        has_fab = any(name in ("fab", "fab-t") for name in names)
        own = [a for a in own if has_fab or not a.startswith(("FAB(", "UntargetedFAB("))]
        own += [repr(Square())] * (len(names) > len(own))
    return (*earlier, *own)


def unreached(run: Store) -> int:
    """How many of the cascade's last attacks had no sample left. A thin success ends no search."""
    names, records = run.fact("attack_names") or run.identity["attacks"], run.records.values()
    searched = [record for record in records if record.correct or record.hits]
    if not (searched and run.identity["eps"]):
        return len(fitted_cascade(run))
    if run.is_curve or any(r.verdict != "broken" or r.hits for r in searched):
        return 0
    places = (names.index(r.attack) for r in searched if r.attack in names)
    return len(names) - 1 - max(places, default=-1) if run.fact("attack_names") else 0


def fallbacks(run: Store) -> int:
    """On how many samples the search found its gradients useless."""
    return sum(bool(record.notes & MASKING.keys()) for record in run.records.values())


def had_gradients(run: Store) -> bool:
    """True, too, if the search asked for none."""
    slopes = {record.had_slope for record in run.records.values()}
    has_none = run.fact("has_slope") is False and (False in slopes or fallbacks(run) > 0)
    return bool(
        not has_none or True in slopes or run.identity.get("surrogate") or run.fact("bridges")
    )
