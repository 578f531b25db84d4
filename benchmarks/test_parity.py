"""Each published attack against its authors' code: the same count, with no more passes."""

import pytest

import robfast
from benchmarks.peers import AUTHORS, CASES

RELEASED = {"acg": robfast.ACG(runs=2, released_sign=True, clamp=True)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("attack", AUTHORS)
def test_parity(report, testbed, device, attack, case):
    model, images, labels, eps = testbed.load(case)
    result = robfast.evaluate(
        model, images, labels, eps, RELEASED.get(attack, attack), device=device
    )
    robust = int(result.robust.sum())
    forwards, backwards = (passes.float().mean() for passes in (result.forwards, result.backwards))
    theirs, their_forwards, their_backwards = AUTHORS[attack][CASES.index(case)]
    report(attack, **{case: f"{robust}; {forwards:.1f} + {backwards:.1f}"})
    report(f"{attack}, authors", **{case: f"{theirs}; {their_forwards} + {their_backwards}"})
    assert abs(robust - theirs) <= (len(images) // 100 if "mnist" in case else 3)
    assert forwards + backwards <= their_forwards + their_backwards
