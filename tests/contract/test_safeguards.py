"""The contract can fail: each guarantee breaks when its safeguard is taken away."""

import pytest

from robfast.core import limits
from robfast.model import opening
from robfast.model.judge import Judge
from robfast.pipeline import run, stages
from robfast.pipeline.reuse import EarlierResult
from tests.contract import guarantees
from tests.contract.jobs import SAMPLES, Job, Kind

REGRESSION = Kind(task="regression")


def breaks():
    return pytest.raises((AssertionError, pytest.fail.Exception))


def do_nothing(*arguments, **options):
    return None


def test_without_the_checks_of_batch_dependence(monkeypatch):
    monkeypatch.setattr(opening, "is_repeatable", lambda probe: True)
    monkeypatch.setattr(Judge, "check_places", do_nothing)
    with breaks():
        guarantees.a_model_that_depends_on_its_batch_is_refused("evaluate", Job(REGRESSION))


def test_without_the_measure_of_masking(monkeypatch):
    monkeypatch.setattr(stages, "with_masking_measured", lambda search, threat: search)
    with breaks():
        guarantees.a_hidden_gradient_is_attacked_or_reported("evaluate", Job(Kind()), attack="pgd")


def test_without_the_earlier_points(monkeypatch, tmp_path):
    monkeypatch.setattr(EarlierResult, "take_over", lambda self, records: [list(records)])
    monkeypatch.setattr(EarlierResult, "keep_worse_points", do_nothing)
    with breaks():
        guarantees.more_is_never_weaker("evaluate", Job(REGRESSION), tmp_path)


def test_without_the_check_of_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "check_resumable", do_nothing)
    with breaks():
        guarantees.a_folder_notices_changes("evaluate", Job(REGRESSION), tmp_path / "out")


def test_without_the_limits(monkeypatch):
    monkeypatch.setattr(limits, "check_limit", do_nothing)
    with breaks():
        guarantees.too_much_is_refused_early("evaluate", Job(Kind(), 50 * SAMPLES), monkeypatch)
