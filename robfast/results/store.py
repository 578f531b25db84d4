"""All that is known of a job, whether it is in memory or was read from a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from robfast.core.goal import UNTARGETED, Goal, stored_goal
from robfast.core.record import Passes, Record
from robfast.core.region import stored_region
from robfast.core.settings import Normalisation, parse_normalisation
from robfast.core.threat import Threat, parse_bounds


@dataclass
class Store:
    identity: dict[str, Any]
    examples: Mapping[int, Tensor]
    records: dict[int, Record] = field(default_factory=dict)
    # What each worker knew of the whole job, in each invocation of it. The latest comes last.
    facts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def threat(self) -> Threat:
        identity, region = self.identity, stored_region(self.identity.get("region"))
        return Threat(identity["eps"], parse_bounds(identity["bounds"]), identity["norm"], region)

    @property
    def goal(self) -> Goal:
        return (
            stored_goal(self.identity["goal"], self.identity.get("n", len(self.records)))
            or UNTARGETED
        )

    @property
    def title(self) -> str:
        """The threat, and any goal."""
        return ", ".join(filter(None, map(str, (self.threat, self.goal))))

    @property
    def is_curve(self) -> bool:
        """Each example is then the closest found, and eps is only the largest radius searched."""
        return bool(self.identity.get("curve"))

    @property
    def normalisation(self) -> Normalisation | None:
        return parse_normalisation(self.identity["mean"], self.identity["std"])

    @property
    def overhead(self) -> Passes:
        """The passes of checks, the survey and tuning. A resumed job counts them once."""
        return max((Passes(*facts["overhead"]) for facts in self.facts), default=Passes())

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
