"""What a search on a coarse copy leaves to the model itself, against a linear model's answer."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import robfast
from robfast.tuning.tuner import Tuner

EPS = 0.1
# Each image's margin at its worst point. The largest logit is about 1.
WORST_MARGINS = torch.tensor([-0.05, -0.004, -0.002, 0.003, 0.005, 0.05])


def search_with_a_copy(monkeypatch, bias, doubt, attack="race", flips_a_sign=False):
    """The copy's margins are too high by `bias`. Returns the result, and the model's own calls."""
    slopes = torch.tensor([1.0, 1.0, 1.0, 0.005 / EPS / 2])
    calls = Counter()

    def logits(x):
        rival = 1 + (x - 0.5) @ slopes
        return torch.stack([torch.ones_like(rival), rival], 1)

    def model(x):
        return logits(x)

    def exact(x, widths):
        calls["gradient" if x.requires_grad else "forward"] += len(x)
        return logits(x)

    def copy(x, widths):
        if flips_a_sign:
            x = torch.cat([x[:, :3], 2 * x[:, 3:].detach() - x[:, 3:]], 1)
        return logits(x) + torch.tensor([bias, 0.0])

    def tuned(self, search, **_):
        return replace(search, tuned=copy, captured=exact, exact_below=doubt)

    monkeypatch.setattr(Tuner, "tuned", tuned)
    images = torch.full((len(WORST_MARGINS), 4), 0.5)
    images[:, 0] -= WORST_MARGINS + EPS * slopes.sum()
    labels = torch.zeros(len(images), dtype=torch.long)
    return robfast.evaluate(model, images, labels, EPS, attack), calls


@pytest.mark.parametrize("attack", ["race", "apgd-ce", "pgd"])
@pytest.mark.parametrize("bias", [-0.008, 0.008])
def test_rounding_neither_hides_a_success_nor_costs_a_gradient(monkeypatch, bias, attack):
    result, calls = search_with_a_copy(monkeypatch, bias, doubt=0.02, attack=attack)
    assert torch.equal(result.robust, WORST_MARGINS > 0)
    assert (result.margin[result.robust] > 0).all()
    assert calls["gradient"] == 0


def test_a_copy_that_errs_beyond_its_doubt_is_left(monkeypatch):
    result, calls = search_with_a_copy(monkeypatch, bias=-0.03, doubt=0.001)
    assert torch.equal(result.robust, WORST_MARGINS > 0)
    assert calls["gradient"] > 0


def test_the_race_makes_up_for_rounded_gradients_on_a_narrow_survivor(monkeypatch):
    result, _ = search_with_a_copy(monkeypatch, bias=0.0, doubt=0.04, flips_a_sign=True)
    assert torch.equal(result.robust, WORST_MARGINS > 0)
