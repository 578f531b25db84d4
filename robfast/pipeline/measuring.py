"""Measures a model on the job's first images, before the search. Each runs again with a smaller
batch if memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

from robfast.core.randomness import with_one_draw
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.model.batching import BatchSize
from robfast.model.behaviour import CheckedModel
from robfast.model.bridges import Bridged, Chooser
from robfast.model.gaps import Bridges
from robfast.model.hidden import SlopeMeter
from robfast.model.survey import IMAGES, Survey, survey

T = TypeVar("T")


class Measuring:
    def __init__(
        self, model: CheckedModel, source: Source, seed: int, device: torch.device, batch: BatchSize
    ) -> None:
        self.model, self.source, self.seed = model, source, seed
        self.device, self.batch = device, batch
        self.exact: Model = model.exact  # with its bridges, once they are chosen
        self.bridges: Bridges = {}
        self.passes = Passes()

    def images(self) -> torch.Tensor:
        return self.source.read(range(len(self.source))[:IMAGES]).to(self.device)

    def comparable(self, model: Model) -> Model:
        return with_one_draw(model, self.device, self.seed) if self.model.is_random else model

    def fitting(self, work: Callable[[int], T]) -> T:
        while True:
            try:
                return work(self.batch.rows)
            except (RuntimeError, MemoryError) as error:
                self.batch.halve(error, min(self.batch.rows, IMAGES))

    def bridge(self, change: float) -> None:
        def choose(rows: int) -> Bridges:
            scene = self.images(), change, self.source.bounds, rows
            bridges = (chooser := Chooser(self.model.adapter, self.comparable, *scene)).choose()
            self.passes = self.passes.plus(*chooser.passes)
            return bridges

        if self.model.gradient.has_gaps and (bridges := self.fitting(choose)):
            self.bridges, self.exact = bridges, Bridged(self.model.adapter, bridges)

    def survey(self, threat: Threat) -> Survey:
        settings = self.source, self.model.classes, threat, self.seed, self.device
        found = self.fitting(lambda rows: survey(self.comparable(self.exact), *settings, rows))
        self.passes = self.passes.plus(found.forwards, found.backwards)
        return found

    def visible_share(self, model: Model) -> float:
        def measure(rows: int) -> float:
            share = (meter := SlopeMeter(model, self.source.bounds, rows)).visible_share(images)
            self.passes = self.passes.plus(*meter.passes)
            return share

        images = self.images()
        return self.fitting(measure)
