"""CR's wall time, beside its authors' code and a bare loop of the same passes."""

import pytest

import robfast
from benchmarks.bare import bare_loop
from benchmarks.peers import CASES, authors_cr


@pytest.mark.parametrize("case", CASES)
def test_cr_speed(benchmark, report, request, testbed, device, case):
    model, images, labels, eps = testbed.load(case)
    model.to(device)
    result = benchmark.pedantic(robfast.evaluate, (model, images, labels, eps, "cr"))
    bare = bare_loop(model, images, result)
    report(case, **{"seconds": result.seconds, "robfast/bare": result.seconds / bare})
    theirs = authors_cr(request.config, model, images, labels, eps)
    report(case, **{"authors' seconds": theirs, "authors/robfast": theirs / result.seconds})
