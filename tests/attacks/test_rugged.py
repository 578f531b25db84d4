"""A rugged model, on which each part of the race is needed, and the audit notices a missing one."""

import pytest
import torch
from safetensors.torch import load_file

import robfast
from robfast import bundled
from robfast.attacks.race.efforts import EFFORTS
from robfast.search import activations
from robfast.search.calibration import Calibrator
from scripts import fashion, train_rugged

STANDARD = EFFORTS["standard"]._replace(audited=0)


def evaluate(effort, rows):
    model, (images, labels) = train_rugged.network(), bundled.data()
    model.load_state_dict(load_file(train_rugged.WEIGHTS))
    job = model, fashion.silhouettes(255 * images[rows]), labels[rows], train_rugged.EPS
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "standard", effort)
        # A second race in a smaller ball would make up for the part that was taken out.
        patch.setattr("robfast.attacks.race.radii.may_overshoot", lambda *_: False)
        return robfast.evaluate(*job, robfast.Race(), tune="native", batch_size=64)


@pytest.fixture(scope="module")
def contested():
    """The images that outlast the nearest target's opening, and how many outlast the race."""
    rows = evaluate(STANDARD._replace(targets=1, rounds=()), torch.arange(600)).robust.nonzero()[
        :, 0
    ]
    whole = evaluate(STANDARD, rows)
    assert not whole.warnings
    return rows, whole.robust.sum()


def with_rounds(**changes):
    return STANDARD._replace(rounds=tuple(round._replace(**changes) for round in STANDARD.rounds))


WEAKENED = {
    "one target": STANDARD._replace(targets=1),
    "no first round": STANDARD._replace(rounds=STANDARD.rounds[1:]),
    "no second round": STANDARD._replace(rounds=STANDARD.rounds[::2]),
    "no last round": STANDARD._replace(rounds=STANDARD.rounds[:2]),
    "no roughness": with_rounds(slack=0),
    "no repeats": with_rounds(repeats=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WEAKENED)
def test_a_smaller_table_leaves_more(contested, name):
    rows, robust = contested
    least = 1 if name == "no repeats" else 2  # the last round makes up for most of a repeat
    assert evaluate(WEAKENED[name], rows).robust.sum() >= robust + least


@pytest.mark.slow
@pytest.mark.parametrize(
    "switch",
    [(Calibrator, "softens", lambda *_: False), (activations, "LARGEST_WINDOW", 0)],
    ids=["all", "pools"],
)
def test_true_slopes_leave_more(contested, switch, monkeypatch):
    rows, robust = contested
    monkeypatch.setattr(*switch)
    assert evaluate(STANDARD, rows).robust.sum() > robust + 1


@pytest.mark.slow
def test_the_audit_warns_of_a_race_without_its_rounds(contested):
    rows, robust = contested
    result = evaluate(STANDARD._replace(rounds=(), audited=0.2, escalates=False), rows)
    (warning,) = result.warnings
    assert f"broke {result.audit.fell} of {result.audit.audited}" in warning
    missed = (result.robust.sum() - robust) / result.robust.sum()
    assert 0.1 < missed < result.audit.bound
