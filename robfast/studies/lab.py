"""Runs many attacks on one model and its samples, and caches the results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.attacks.run import Attack
from robfast.core.errors import InputError
from robfast.core.record import Record
from robfast.core.verdict import Model
from robfast.data.sources import Source, TensorSource
from robfast.evaluation import evaluate
from robfast.pipeline.stages import through
from robfast.results.result import Result

Flags: TypeAlias = NDArray[np.bool_]


def float32_tuning(device: torch.device) -> str:
    """A fixed tuning, so that every attack runs the same model at the same cost per pass."""
    return "channels-last+native" if device.type == "cpu" else "channels-last"


class Tally(NamedTuple):
    """Per sample. As in the papers, a sample that is wrong when clean counts as fooled."""

    fooled: Flags
    passes: NDArray[np.int64]  # forward + backward, without checks and tuning

    def figures(self) -> dict[str, float]:
        success = 100 * float(self.fooled.mean())
        return {"success": success, "accuracy": 100 - success, "passes": float(self.passes.mean())}


@dataclass
class Lab:
    model: Model
    source: Source
    seed: int
    settings: dict[str, Any]  # for `evaluate`
    announce: Callable[[Attack], None] = lambda attack: None
    done: dict[tuple[Attack, bool], Result] = field(default_factory=dict)

    def run(self, attack: Attack, traced: bool = False) -> Result:
        """A traced search goes on after its success, so that every sample has every step."""
        if (attack, traced) not in self.done:
            self.announce(attack)
            trace: bool | Literal["full"] = "full" if traced else False
            self.done[attack, traced] = evaluate(
                self.model, self.source, attack=attack, seed=self.seed, trace=trace, **self.settings
            )
        return self.done[attack, traced]

    def tally(self, *parts: Attack) -> Tally:
        """The outcome of running `parts` in turn, put together from each one's cached run."""
        records = [Record(index, -1, forwards=1) for index in range(len(self.source))]
        deque(through([partial(self.replay, part) for part in parts], records), 0)
        passes = np.array([record.forwards + record.backwards for record in records])
        return Tally(np.array([not record.robust for record in records]), passes)

    def replay(self, attack: Attack, records: Iterable[Record]) -> Iterator[list[Record]]:
        """A stage that looks up what the attack did, after the clean pass."""
        for record in records:
            alone = self.run(attack)._records[record.id]
            record.forwards += alone.forwards - 1
            record.backwards += alone.backwards
            record.verdict = alone.verdict
            yield [record]

    def steps(self, attack: Attack) -> NDArray[Any]:
        """The trace of an attack with one run, as [correctly classified sample, step]."""
        result = self.run(attack, traced=True)
        if not (correct := int(result.clean.sum())):
            raise InputError("the model gets none of these images right, so there is no search")
        if result.trace is None or result.trace["run"].any():
            raise InputError("this study needs gradients, and the model gives none")
        return result.trace.reshape(correct, -1)

    def other_seeds(self, parts: list[Attack], chosen: Flags, seeds: int) -> NDArray[np.int64]:
        """For each chosen sample, with how many of the next seeds the cascade breaks it."""
        if not (ids := np.flatnonzero(chosen).tolist()):
            return np.zeros(0, np.int64)
        source = TensorSource(self.source.read(ids), self.source.labels[ids], self.source.bounds)
        labs = (replace(self, source=source, seed=self.seed + i + 1, done={}) for i in range(seeds))
        return np.asarray(np.sum([lab.tally(*parts).fooled for lab in labs], 0))
