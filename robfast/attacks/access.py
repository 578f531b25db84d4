"""The attack for a model that may only be queried, or not even that."""

from dataclasses import dataclass
from functools import cache, cached_property

from robfast.attacks.rays import RayS
from robfast.attacks.run import Attack, Note, Plan, Run, Sample, Search
from robfast.attacks.square import Square, square_plan
from robfast.attacks.transfer import Transfer
from robfast.core import losses
from robfast.core.errors import InputError
from robfast.core.settings import MOST_STEPS, check_whole, choose

ACCESS = {name: name for name in ("gradients", "scores", "labels", "none")}
USUAL_QUERIES = 5000
RESERVED = {"PacedSquare": 5, "RayS": 2}  # for the clean image, Square's start, and verification
TRIAL_QUERIES = 20  # that show whether the scores move at all
TRIAL = square_plan(TRIAL_QUERIES, losses.margin)


@cache
def paced_plan(queries: int) -> Plan:
    return square_plan(queries, losses.margin, 10_000 / queries)


def looks_rounded(scores: list[float]) -> bool:
    return len(set(scores)) < len(scores) or all(score.is_integer() for score in scores)


@dataclass(frozen=True, kw_only=True)
class PacedSquare(Square):
    """Its windows shrink over its own queries as they would over 10,000."""

    name = "square"

    @cached_property
    def plan(self) -> Plan:
        return paced_plan(self.queries)

    def search(self, sample: Sample) -> Search:
        """Scores that do not move tell no more than the class does, so RayS takes over."""
        may_be_coarse = sample.norm == "Linf" and looks_rounded(sample.logits)
        if not may_be_coarse or self.queries < 4 * TRIAL_QUERIES:
            yield from super().search(sample)
            return
        (outcome,) = yield [Run(TRIAL)]
        left = self.queries - TRIAL_QUERIES - RESERVED["PacedSquare"]
        if outcome.logits == outcome.last_logits == sample.logits:
            sample.notes.add(Note.LABELS_ONLY)
            yield from RayS(queries=left).search(sample)
        else:
            yield [Run(paced_plan(left))]


def parse_access(access: str) -> str:
    return choose("access", access, ACCESS)


def check_surrogates(access: str, count: int) -> None:
    if access == "none" and not count:
        raise InputError(
            "without access to the model, the attack needs other models to make its examples on",
            in_python="give one or a list as surrogate",
            on_command_line="name each with --surrogate",
        )
    if access in ("scores", "labels") and count:
        raise InputError("a surrogate gives gradients; leave out one of it and access")
    if access == "gradients" and count > 1:
        raise InputError(
            "only a transfer attack takes several surrogates",
            in_python='give one, or access="none"',
            on_command_line="name one, or give --access none",
        )


def transfer_attack(norm: str) -> Attack:
    if norm in ("L0", "patch"):
        raise InputError(
            f"the transfer attack has no {norm} form, only Linf, L2 and L1; use the access 'scores'"
        )
    return Transfer()


def query_attack(access: str, queries: int | None, norm: str) -> Attack:
    """One that asks about each sample at most so many times in all."""
    total = check_whole("queries", USUAL_QUERIES if queries is None else queries, 10, MOST_STEPS)
    if access == "scores":
        return PacedSquare(queries=total - RESERVED["PacedSquare"])
    if norm != "Linf":
        raise InputError(f"with labels only, robfast attacks in Linf alone, not {norm}; use scores")
    return RayS(queries=total - RESERVED["RayS"])
