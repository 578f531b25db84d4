"""Which attacks did a job's work. Its spec says only which were asked for."""

from robfast.attacks.access import RESERVED
from robfast.attacks.description import described
from robfast.attacks.square import Square
from robfast.core.job_spec import JobSpec, StoredAttack
from robfast.results.findings import MASKING
from robfast.store.store import Store

ATTACK_TITLES = {
    "FAB": "targeted FAB",
    "UntargetedFAB": "untargeted FAB",
    "PacedSquare": "Square on scores",
    "Transfer": "transfer",
}
THEN = " → "


def query_budget(attack: StoredAttack) -> str | None:
    """Of a query attack, with the queries that it leaves for its checks."""
    if attack.kind not in RESERVED:
        return None
    return f"at most {attack.settings['queries'] + RESERVED[attack.kind]:,} queries per image"


def in_words(attack: StoredAttack) -> str:
    """For people to read. The caller's own attack stays as it describes itself."""
    if attack.kind in (None, "Closest"):
        return attack.text
    if attack.kind == "Race":
        return f"race, {attack.settings['effort']} effort"
    settings = ", ".join(f"{name} {value}" for name, value in attack.settings.items())
    title = ATTACK_TITLES.get(str(attack.kind), attack.kind)
    return f"{title} ({query_budget(attack) or settings.replace('_', ' ')})"


def cascade_of(spec: JobSpec) -> list[StoredAttack]:
    """With the attacks of any earlier result. One search that went through several radii is one."""
    earlier = spec.survivors_of
    if earlier is None:
        return list(spec.attacks)
    is_same_search = [a.text for a in earlier.attacks] == [a.text for a in spec.attacks]
    if is_same_search and earlier.eps != spec.eps:
        return cascade_of(earlier)
    return [*cascade_of(earlier), *spec.attacks]


def fitted_cascade(run: Store) -> list[StoredAttack]:
    """On a model without a gradient, FAB is dropped and Square may be added."""
    attacks = list(run.spec.attacks)
    earlier = cascade_of(run.spec)[: -len(attacks)]
    names = run.latest.attack_names
    if names and not {"fab", "fab-t"} & set(names):
        attacks = [attack for attack in attacks if attack.kind not in ("FAB", "UntargetedFAB")]
    if len(names) > len(attacks):
        attacks.append(described(Square()))
    return earlier + attacks


def unreached(run: Store) -> int:
    """How many of the cascade's last attacks had no sample left. A thin success ends no search."""
    searched = [record for record in run.records.values() if record.correct or record.hits]
    if not searched or run.spec.eps == 0:
        return len(fitted_cascade(run))
    names = run.latest.attack_names
    has_survivors = any(record.verdict != "broken" or record.hits for record in searched)
    if run.is_curve or has_survivors or not names:
        return 0
    reached = [names.index(record.attack) + 1 for record in searched if record.attack in names]
    return len(names) - max(reached, default=0)


def fallbacks(run: Store) -> int:
    """On how many samples the search found its gradients useless."""
    return sum(1 for record in run.records.values() if record.notes & MASKING.keys())


def had_gradients(run: Store) -> bool:
    """True, too, if the search asked for none."""
    slopes = {record.had_slope for record in run.records.values()}
    if True in slopes or run.spec.surrogate or run.latest.bridges:
        return True
    was_missed = False in slopes or fallbacks(run) > 0
    return not (run.latest.has_slope is False and was_missed)
