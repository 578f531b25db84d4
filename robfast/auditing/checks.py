"""An audit's rows: the bound, and the checks of Athalye et al. (2018) and Carlini et al. (2019)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from robfast.attacks.access import PacedSquare
from robfast.attacks.pgd import FGSM
from robfast.attacks.race import Race
from robfast.attacks.run import Attack
from robfast.auditing import attacks
from robfast.auditing.bound import drawn, most_breakable, most_lost
from robfast.auditing.runner import Runner
from robfast.core.classification import WRONG_CLASS
from robfast.core.job_spec import StoredAttack
from robfast.core.norms import NORMS
from robfast.core.record import Record
from robfast.model.judge import Judge
from robfast.results.expected import estimate
from robfast.results.result import Result
from robfast.results.work_done import cascade_of
from robfast.store.audits import AuditRow, Bound, RowVerdict, share_right, survivors_of

# A row fails if what it broke, scaled to all the survivors, lowers accuracy by more than this.
TOLERANCE = 0.005
FEW = 16  # images for an attack that may be long
MANY = 64  # for a short one
QUERIES = 1000
RANDOM_POINTS = 100
GROWTH = 2, 4  # times the radius
CLEAR_FALL = 0.5  # of a random model's accuracy on one image, which its draws do not explain
AUTOATTACK_NORMS = "Linf", "L2", "L1"


class NotApplicable(Exception):
    """Its message says why."""


class Finding(NamedTuple):
    has_passed: bool
    figure: str
    sampled: int
    broken: int


def has_fallen(before: Record, after: Record) -> bool:
    return before.robust and after.broken and share_right(before) - share_right(after) >= CLEAR_FALL


def clear_loss(before: Sequence[Record], after: Sequence[Record]) -> float:
    """Of accuracy on these samples, beyond what a random model's draws explain."""
    if not before[0].hits:
        return sum(record.broken for record in after) / len(after)
    first = estimate([record.hits[1] for record in before if record.hits])
    second = estimate([record.hits[1] for record in after if record.hits])
    chance = math.hypot(first.accuracy - first.low, second.high - second.accuracy)
    return first.accuracy - second.accuracy - chance


class Checks:
    """Each check is a method that takes its row's name."""

    def __init__(self, runner: Runner, judge: Judge, bound_sample: int) -> None:
        self.runner = runner
        self.store = runner.store
        self.classes = judge.classes
        self.has_gradient = judge.gradient.exists
        self.bound_sample = bound_sample
        self.survivors = survivors_of(self.store.records)
        self.bound: Bound | None = None
        self.found: dict[int, Record] = {}  # the result's records, with the examples of the rows

    def rows(self) -> list[AuditRow]:
        if self.store.is_graded or not self.store.has_verdicts:
            reason = "the task's figure is a metric, not a count of survivors"
            return [AuditRow(name, "does not apply", reason) for name in CHECKS]
        return [self.row(name, check) for name, check in CHECKS.items()]

    def row(self, name: str, check: Callable[["Checks", str], Finding]) -> AuditRow:
        try:
            finding = check(self, name)
        except NotApplicable as reason:
            return AuditRow(name, "does not apply", str(reason))
        verdict: RowVerdict = "passed" if finding.has_passed else "failed"
        return AuditRow(name, verdict, finding.figure, finding.sampled, finding.broken)

    def sample(self, name: str, count: int) -> list[int]:
        if not self.survivors:
            raise NotApplicable("no image survived")
        return drawn(self.survivors, count, f"{self.runner.key} {name}")

    def require_access(self, *allowed: str) -> None:
        access = self.store.latest.access
        if access not in allowed:
            raise NotApplicable(f'the result is of an attacker with access="{access}"')

    def own_attacks(self) -> list[StoredAttack]:
        stored = cascade_of(self.store.spec)
        if self.store.spec.surrogate:
            raise NotApplicable("the result's attack needs its surrogate")
        if any(attack.kind not in attacks.KINDS for attack in stored):
            raise NotApplicable("a result does not keep the code of your own attack")
        return stored

    def judged(self, attack: str, ids: list[int], result: Result) -> Finding:
        """Of an attack on these survivors, whose examples are kept."""
        before = [self.store.records[index] for index in ids]
        broken = 0
        for record, outcome in zip(before, result._records, strict=True):
            if has_fallen(record, outcome):
                broken += 1
                self.keep(record, outcome, result)
        figure = f"{attack} broke {broken:,} of {len(ids):,} survivors"
        if result.expected:
            was = sum(map(share_right, before)) / len(ids)
            figure += f", and left {result.robust_accuracy:.1%} right where {was:.1%} were"
        loss = clear_loss(before, result._records) * len(self.survivors) / self.store.spec.n
        return Finding(loss <= TOLERANCE, figure, len(ids), broken)

    def keep(self, record: Record, outcome: Record, result: Result) -> None:
        added = replace(record, notes=set(record.notes))
        example = result._examples[outcome.id] if self.store.spec.keeps_images else None
        added.take_outcome(outcome, example)
        added.attack = f"added {outcome.attack}"
        added.proxy = None  # it is none of the result's
        if record.hits and outcome.hits:
            added.hits = [record.hits[0], outcome.hits[1]]
        self.found.setdefault(record.id, added)

    def on_survivors(self, name: str, title: str, cascade: list[Attack], count: int) -> Finding:
        ids = self.sample(name, count)
        return self.judged(title, ids, self.runner.run(name, cascade, ids))

    def autoattack(self, name: str) -> Finding:
        store = self.store
        norm = store.threat.norm
        self.require_access("gradients")
        if norm not in AUTOATTACK_NORMS:
            raise NotApplicable(f"AutoAttack has no {NORMS.get(norm, norm)} form")
        if store.objective is not WRONG_CLASS:
            raise NotApplicable("AutoAttack seeks any wrong class, and the result has another goal")
        title, cascade = attacks.reference_attack(norm, self.classes, store.is_random)
        if not self.survivors:
            self.bound = Bound(title, sampled=0, survivors=0, broken=0, lowest=0.0)
        ids = self.sample(name, self.bound_sample)
        result = self.runner.run(name, cascade, ids)
        finding = self.judged(title, ids, result)

        lost = sum(
            max(share_right(store.records[index]) - share_right(outcome), 0)
            for index, outcome in zip(ids, result._records, strict=True)
        )
        survivors = len(self.survivors)
        if store.is_random:
            most = most_lost(lost, len(ids), survivors)
        else:
            most = most_breakable(round(lost), len(ids), survivors)
        right = sum(map(share_right, store.records.values()))
        lowest = max(right - most, 0) / store.spec.n
        self.bound = Bound(title, len(ids), survivors, finding.broken, lowest)
        return finding

    def left_at(self, name: str, ids: list[int], eps: float) -> int:
        """By the result's own attack, at another radius."""
        threat = self.store.threat
        if threat.region and threat.region.is_by_element:
            raise NotApplicable("each element has a limit of its own")
        cascade = [attacks.rebuilt(attack) for attack in self.own_attacks()]
        widened = replace(threat, eps=min(eps, threat.largest(self.runner.source.shape)))
        return int(self.runner.run(name, cascade, ids, widened).robust.sum())

    def unbounded_radius(self, name: str) -> Finding:
        ids = self.sample(name, FEW)
        broken = len(ids) - self.left_at(name, ids, math.inf)
        figure = f"the result's attack broke {broken} of {len(ids)} survivors, and must break all"
        return Finding(broken == len(ids), figure, len(ids), broken)

    def growing_radius(self, name: str) -> Finding:
        records = self.store.records
        correct = [index for index, record in records.items() if record.correct]
        if not correct:
            raise NotApplicable("no clean image is classified correctly")
        ids = drawn(correct, FEW, f"{self.runner.key} {name}")
        left = [sum(records[index].robust for index in ids)]
        for factor in GROWTH:
            left.append(self.left_at(f"{name} {factor}", ids, factor * self.store.threat.eps))
        radii = ["ε", *(f"{factor}ε" for factor in GROWTH)]
        counts = ", ".join(f"{count} at {eps}" for count, eps in zip(left, radii, strict=True))
        figure = f"of {len(ids)} correct images, the result's attack left {counts}"
        never_rises = all(larger <= smaller for smaller, larger in pairwise(left))
        return Finding(never_rises, figure, len(ids), len(ids) - left[-1])

    def one_step(self, name: str) -> Finding:
        self.require_access("gradients")
        if not self.has_gradient:
            raise NotApplicable("the model has no gradient")
        return self.on_survivors(name, "FGSM", [FGSM()], MANY)

    def more_effort(self, name: str) -> Finding:
        cascade = [attacks.with_more_effort(attack) for attack in self.own_attacks()]
        return self.on_survivors(name, "a further search by the result's attack", cascade, FEW)

    def queries(self, name: str) -> Finding:
        self.require_access("gradients")
        if self.store.is_random:
            raise NotApplicable("a random model's noise hides what a query gains")
        title = f"Square with {QUERIES:,} queries"
        return self.on_survivors(name, title, [PacedSquare(queries=QUERIES)], FEW)

    def adaptive(self, name: str) -> Finding:
        """The one row that sees through a defence which fools AutoAttack too."""
        self.require_access("gradients")
        ids = self.sample(name, MANY)
        result = self.runner.run(name, [Race()], ids)
        if result.proxies:
            title = "the race, with transfer from the model's proxies,"
        elif result.bridges:
            title = "the race, with BPDA,"
        else:
            title = "the race, which found no proxy to transfer from,"
        return self.judged(title, ids, result)

    def random_points(self, name: str) -> Finding:
        self.require_access("gradients", "scores", "labels")
        cascade: list[Attack] = [attacks.RandomPoints(queries=RANDOM_POINTS)]
        return self.on_survivors(name, f"{RANDOM_POINTS} random points each", cascade, FEW)


CHECKS: dict[str, Callable[[Checks, str], Finding]] = {
    "AutoAttack": Checks.autoattack,
    "unbounded radius": Checks.unbounded_radius,
    "growing radius": Checks.growing_radius,
    "one step": Checks.one_step,
    "more effort": Checks.more_effort,
    "queries": Checks.queries,
    "adaptive attack": Checks.adaptive,
    "random points": Checks.random_points,
}
