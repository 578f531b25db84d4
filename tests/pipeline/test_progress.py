"""A random model's progress is counted in passes."""

from contextlib import contextmanager

import pytest
import torch

import robfast
from robfast.pipeline import run
from tests import toys

NETWORK, IMAGES, LABELS, _ = toys.linear(16, classes=6)


def noisy(x):
    return NETWORK(x + 0.1 * torch.randn_like(x))


@pytest.mark.parametrize("options", [{}, {"passes": 60}, {"attack": robfast.PGD(steps=3)}])
def test_the_total_is_near_the_truth_before_any_sample_has_finished(options, monkeypatch):
    counts = []

    @contextmanager
    def recorded(samples, shown, passes):
        yield lambda finished, fallen: counts.append((finished, *passes()))

    monkeypatch.setattr(run, "progress_bar", recorded)
    result = robfast.evaluate(noisy, IMAGES, LABELS, 0.03, **options)
    typical = float((result.forwards + result.backwards)[1:].double().mean())
    _, done, total = counts[-1]
    assert done == total == pytest.approx(len(IMAGES) * typical, rel=0.05)
    early = [(done, estimate) for finished, done, estimate in counts if done and not finished]
    assert len(set(early)) >= 3
    assert all(estimate == pytest.approx(total, rel=0.3) for _, estimate in early)


def test_the_bar_names_passes(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("robfast.pipeline.progress.REFRESH_SECONDS", 0)
    robfast.evaluate(noisy, IMAGES, LABELS, 0.03, passes=30, progress=True)
    assert "passes, 16/16 images" in capsys.readouterr().err
