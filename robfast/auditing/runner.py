"""Runs an audit's attacks. Each is an ordinary job, on some of the result's samples."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import torch

from robfast.attacks.run import Attack
from robfast.core.classification import Target
from robfast.core.objective import Objective
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.sources import Source
from robfast.data.subset import Subset
from robfast.engine.job import Job
from robfast.model.batching import BatchSize, first_batch_size
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.pipeline.run import Invocation, Storage
from robfast.pipeline.stages import Runtime
from robfast.results.result import Result
from robfast.store.store import Store
from robfast.tuning.tuner import Tuner


def objective_on(objective: Objective, ids: Sequence[int]) -> Objective:
    if isinstance(objective, Target) and objective.targets.ndim:
        return Target(objective.targets[list(ids)])
    return objective


@dataclass(kw_only=True)
class Runner:
    store: Store  # of the result under audit
    source: Source
    model: Model
    device: torch.device
    batch_size: int | None
    shows_progress: bool
    key: str  # from which the samples and the attacks' seeds follow
    out: Path | None = None
    results: list[Result] = field(default_factory=list)

    @contextmanager
    def opened(self, source: Source, threat: Threat, objective: Objective) -> Iterator[Judge]:
        rows = self.batch_size or first_batch_size(source.shape.numel())
        with open_model(
            self.model,
            source,
            self.device,
            self.store.spec.normalisation(),
            purpose=Purpose.ATTACK,
            threat=threat,
            objective=objective,
            batch=BatchSize(rows, is_provisional=self.batch_size is None),
            access=self.store.latest.access,
        ) as judge:
            # A model may be random too seldom for the checks to see it again.
            yield judge.as_random() if self.store.is_random else judge

    def run(
        self, name: str, attacks: Sequence[Attack], ids: list[int], threat: Threat | None = None
    ) -> Result:
        """The search is on the model itself, since a tuned copy is a part of what is audited."""
        digest = sha256(f"{self.key} {name} {ids}".encode()).hexdigest()[:7]
        objective = objective_on(self.store.objective, ids)
        job = Job(threat or self.store.threat, tuple(attacks), int(digest, 16), objective)
        source = Subset(self.source, ids)
        folder = self.out / f"{name.lower().replace(' ', '-')}-{digest}" if self.out else None
        storage = Storage(folder, self.store.spec.keeps_images, None, {})
        runtime = Runtime(job.backend(None, self.device, source.shape), Tuner("off"), Workers())
        with self.opened(source, job.threat, objective) as judge:
            invocation = Invocation(job, judge, runtime, storage, time.monotonic())
            result = invocation.run(self.shows_progress)
        self.results.append(result)
        return result

    @property
    def passes(self) -> int:
        return sum(int(result.forwards.sum() + result.backwards.sum()) for result in self.results)
