"""The scheduler's time for one slot's step of ACG."""

import numpy as np
import pytest

import robfast
from benchmarks.peers import seconds
from robfast._core import BatchKind, Norm, Problem, Scheduler

SLOTS, STEPS = 256, 100


@pytest.mark.parametrize("classes", [10, 1000])
def test_scheduler(benchmark, report, classes):
    rng = np.random.default_rng(0)
    logits, losses = (
        rng.random((SLOTS, classes), np.float32),
        rng.random((STEPS, SLOTS), np.float32),
    )
    logits[:, 0] = 2
    run = (robfast.ACG().plans[0].compiled, 0, 1, 0, 0, -np.inf, 1, 0, None)

    def whole_runs():
        scheduler = Scheduler(
            SLOTS, SLOTS, 1, Problem(classes, 32, 32, Norm.LINF, 0.03, 0, 1, 1, 0, 0)
        )
        for slot in range(SLOTS):
            scheduler.admit(slot, slot, 0)
            scheduler.begin(slot, [run])
        scheduler.start_runs()
        for step_losses in losses:
            scheduler.select(BatchKind.GRADIENT, SLOTS)
            scheduler.observe(logits, step_losses)

    benchmark(whole_runs)
    report(f"{classes} classes", **{"ns per slot": seconds(whole_runs) / (SLOTS * STEPS) * 1e9})
