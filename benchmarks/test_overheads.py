"""What the input checks and a trace add to an evaluation."""

from statistics import median

import pytest

import robfast
from benchmarks.peers import CASES, seconds
from robfast.data.sources import TensorSource
from robfast.model.opening import Purpose, open_model


@pytest.mark.parametrize("case", CASES)
def test_checks_and_traces(report, testbed, device, case):
    model, images, labels, eps = job = testbed.load(case)
    tuning = robfast.evaluate(model.to(device), images, labels, eps).tuning

    def check():
        with open_model(
            model, source := TensorSource(images, labels), device, purpose=Purpose.ATTACK
        ):
            source.checksum()

    def timed(trace):
        return seconds(lambda: robfast.evaluate(*job, tune=tuning, trace=trace))

    rounds = [(seconds(check), timed(False), timed(True)) for _ in range(5)]
    checks, plain, traced = map(median, zip(*rounds, strict=True))
    report(case, **{"checks/whole": checks / plain, "traced/plain": traced / plain})
