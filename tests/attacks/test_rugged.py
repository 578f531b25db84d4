"""A rugged model, on which each part of the race is needed, and the audit notices a missing one."""

import pytest
import torch
from safetensors.torch import load_file

import robfast
from robfast import bundled
from robfast.attacks.race.efforts import EFFORTS
from robfast.model import kinks
from robfast.model.survey import Surveyor
from scripts import fashion, train_rugged

STANDARD = EFFORTS["standard"]._replace(audited=0)


def evaluate(effort, rows):
    model, (images, labels) = train_rugged.network(), bundled.data()
    model.load_state_dict(load_file(train_rugged.WEIGHTS))
    job = model, fashion.silhouettes(255 * images[rows]), labels[rows], train_rugged.EPS
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "standard", effort)
        return robfast.evaluate(*job, robfast.Race(), tune="native", batch_size=64)


@pytest.fixture(scope="module")
def contested():
    """The images that outlast the nearest target's opening, and how many outlast the race."""
    rows = evaluate(STANDARD._replace(targets=1, heats=()), torch.arange(600)).robust.nonzero()[
        :, 0
    ]
    whole = evaluate(STANDARD, rows)
    assert not whole.warnings
    return rows, whole.robust.sum()


def with_heats(**changes):
    return STANDARD._replace(heats=tuple(heat._replace(**changes) for heat in STANDARD.heats))


WEAKENED = {
    "one target": STANDARD._replace(targets=1),
    "no first heat": STANDARD._replace(heats=STANDARD.heats[1:]),
    "no second heat": STANDARD._replace(heats=STANDARD.heats[::2]),
    "no last heat": STANDARD._replace(heats=STANDARD.heats[:2]),
    "no roughness": with_heats(slack=0),
    "one round": with_heats(rounds=1),
}


@pytest.mark.parametrize("name", WEAKENED)
def test_a_smaller_table_leaves_more(contested, name):
    rows, robust = contested
    assert evaluate(WEAKENED[name], rows).robust.sum() > robust + 1


@pytest.mark.parametrize(
    "switch",
    [(Surveyor, "softens", lambda *_: False), (kinks, "LARGEST_WINDOW", 0)],
    ids=["all", "pools"],
)
def test_true_slopes_leave_more(contested, switch, monkeypatch):
    rows, robust = contested
    monkeypatch.setattr(*switch)
    assert evaluate(STANDARD, rows).robust.sum() > robust + 1


def test_the_audit_warns_of_a_race_without_its_heats(contested):
    rows, robust = contested
    result = evaluate(STANDARD._replace(heats=(), audited=0.2), rows)
    (warning,) = result.warnings
    assert f"broke {result.audit.fell} of {result.audit.audited}" in warning
    missed = (result.robust.sum() - robust) / result.robust.sum()
    assert 0.1 < missed < result.audit.bound


def test_the_revision_follows_every_table(monkeypatch):
    revisions = {robfast.Race(effort=effort).revision for effort in EFFORTS}
    for effort in WEAKENED.values():
        monkeypatch.setitem(EFFORTS, "standard", effort)
        revisions.add(robfast.Race().revision)
    assert len(revisions) == len(EFFORTS) + len(WEAKENED)
