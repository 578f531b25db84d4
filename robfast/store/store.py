"""All that is known of a job, whether it is in memory or was read from a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import ValidationError, convert
from torch import Tensor

from robfast.core.job_spec import JobSpec
from robfast.core.objective import Objective
from robfast.core.record import Passes, Record
from robfast.core.tasks import Task
from robfast.core.threat import Threat
from robfast.store.audits import StoredAudit
from robfast.store.facts import Facts, Origin


@dataclass
class Store:
    spec: JobSpec
    # In memory these two may be the caller's own, which a spec can only name.
    threat: Threat
    objective: Objective
    examples: Mapping[int, Tensor]
    records: dict[int, Record] = field(default_factory=dict)
    # Of each worker, in each invocation of the job. The latest comes last.
    facts: list[Facts] = field(default_factory=list)
    audit: StoredAudit | None = None  # the latest

    @property
    def latest(self) -> Facts:
        """A store has facts as soon as it has a record."""
        return self.facts[-1]

    @property
    def provenance(self) -> dict[str, Any]:
        """Of all invocations, since Python may resume what the command line began."""
        return {key: value for facts in self.facts for key, value in facts.provenance.items()}

    @property
    def origin(self) -> Origin:
        try:
            return convert(self.provenance, Origin)
        except ValidationError:  # the caller's own provenance uses these keys for other things
            return Origin()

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
        goal = str(self.objective)
        return f"{self.threat}, {goal}" if goal else str(self.threat)

    @property
    def is_curve(self) -> bool:
        return self.spec.is_curve

    @property
    def is_random(self) -> bool:
        return any(facts.random_model for facts in self.facts)

    @property
    def mixes_revisions(self) -> bool:
        """Whether the attacks changed between the invocations that finished its samples."""
        return len({facts.revision for facts in self.facts}) > 1

    @property
    def overhead(self) -> Passes:
        """The passes of checks, calibration and tuning. A resumed job counts them once."""
        forwards, backwards = max((facts.overhead for facts in self.facts), default=(0, 0))
        return Passes(forwards, backwards)

    @property
    def seconds(self) -> float:
        longest: dict[str, float] = {}
        for facts in self.facts:  # an invocation's workers ran at the same time
            longest[facts.invocation] = max(longest.get(facts.invocation, 0), facts.seconds)
        return sum(longest.values())
