"""Runs a search that knows of one radius alone at any other, with no point offered."""

from collections.abc import Generator
from contextlib import suppress
from typing import TypeVar

from robfast.attacks.closest.candidates import ClosestPoint, fools
from robfast.attacks.race import radii
from robfast.attacks.run import Outcome, Run, Sample

T = TypeVar("T")


def quietly(search: radii.Steps[T], radius: float) -> radii.Steps[T]:
    search = radii.in_ball(search, radius)
    try:
        runs = next(search)
        while True:
            changed = [run._replace(plan=run.plan.quietly) for run in runs]
            runs = search.send((yield changed))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def first_success(
    search: Generator[list[Run], list[Outcome], object],
    sample: Sample,
    radius: float,
    first_shelf: int,
) -> Generator[list[Run], list[Outcome], ClosestPoint | None]:
    """Of a search at one radius, on the shelves from the given one."""
    search = quietly(search, radius)
    with suppress(StopIteration):
        runs = next(search)
        while True:
            runs = [
                run._replace(shelf=first_shelf + run.shelf, origin=first_shelf + run.origin)
                for run in runs
            ]
            outcomes = yield runs
            for run, outcome in zip(runs, outcomes, strict=True):
                if fools(sample, outcome) and outcome.loss >= run.beat:
                    target = sample.rivals(outcome.logits)[0]
                    return ClosestPoint(target, run.shelf, run.radius, run.radius, fools=True)
            runs = search.send(outcomes)
    return None
