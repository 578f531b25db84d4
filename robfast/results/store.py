"""All that is known of a job, whether it is in memory or was read from a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from robfast.core.classification import WRONG_CLASS, stored_objective
from robfast.core.norms import THREATS, parse_bounds
from robfast.core.objective import Objective
from robfast.core.record import Passes, Record
from robfast.core.region import stored_region
from robfast.core.settings import Normalisation, parse_normalisation
from robfast.core.tasks import Task
from robfast.core.threat import Threat


@dataclass
class Store:
    identity: dict[str, Any]
    examples: Mapping[int, Tensor]
    records: dict[int, Record] = field(default_factory=dict)
    # What each worker knew of the whole job, in each invocation of it. The latest comes last.
    facts: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def threat(self) -> Threat:
        identity, region = self.identity, stored_region(self.identity.get("region"))
        return THREATS[identity["norm"]](identity["eps"], parse_bounds(identity["bounds"]), region)

    @cached_property
    def objective(self) -> Objective:
        count = self.identity.get("n", len(self.records))
        return stored_objective(self.identity["goal"], count) or WRONG_CLASS

    @property
    def task(self) -> Task | None:
        """If it measured each sample, which a curve does not."""
        return self.objective if isinstance(self.objective, Task) and not self.is_curve else None

    @property
    def is_graded(self) -> bool:
        """Its figures are then the task's metrics, and not a count of robust samples."""
        return self.task is not None and self.task.is_graded

    @property
    def has_verdicts(self) -> bool:
        return self.task is None or self.task.limit is not None

    @property
    def title(self) -> str:
        """The threat, and any objective but the usual one."""
        return ", ".join(filter(None, map(str, (self.threat, self.objective))))

    @property
    def is_curve(self) -> bool:
        """Each example is then the closest found, and eps is only the largest radius searched."""
        return bool(self.identity.get("curve"))

    @property
    def normalisation(self) -> Normalisation | None:
        return parse_normalisation(self.identity["mean"], self.identity["std"])

    @property
    def overhead(self) -> Passes:
        """The passes of checks, calibration and tuning. A resumed job counts them once."""
        return Passes(*max((tuple(facts["overhead"]) for facts in self.facts), default=()))

    @property
    def seconds(self) -> float:
        longest: dict[str, float] = {}
        for facts in self.facts:  # an invocation's workers ran at the same time
            invocation = facts["invocation"]
            longest[invocation] = max(longest.get(invocation, 0), facts["seconds"])
        return sum(longest.values())

    def fact(self, key: str) -> Any:
        """The latest, or None."""
        return next((facts[key] for facts in reversed(self.facts) if key in facts), None)
