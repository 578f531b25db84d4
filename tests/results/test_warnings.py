"""Figures that need care get a warning, in the result and in every report."""

from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear(n=20)
WEIGHT = MODEL[1].weight.detach()


class Odd(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def nan_off_the_clean_images(x):
    is_clean = (x[:, None] == IMAGES).flatten(2).all(2).any(1)
    return torch.where(is_clean[:, None], MODEL(x), torch.nan)


def evaluate(forward, attack="race", **settings):
    return robfast.evaluate(Odd(forward), IMAGES, LABELS, 0.02, attack, **settings)


ODD = {
    "not finite during the search on 20 of 20": nan_off_the_clean_images,
    "Clean accuracy is 0.0": lambda x: -MODEL(x),
    "The model is random": lambda x: MODEL(x + 0.01 * torch.randn_like(x)),
    "are zero or missing": lambda x: MODEL(x).detach(),
    "tied with the highest other on 20 of 20": lambda x: 0 * MODEL(x),
}


@pytest.mark.parametrize("message", ODD)
def test_a_warning_reaches_every_report(message, run, capsys):
    attack = [robfast.PGD(steps=2), robfast.Square(queries=5)]
    result = evaluate(ODD[message], attack, out="out")
    texts = [" ".join(result.warnings), capsys.readouterr().err, run("report out")[1]]
    texts += [" ".join(robfast.load("out").summary()["warnings"])]
    texts += [Path(f"out/report.{s}").read_text() for s in ("html", "md", "tex", "csv", "json")]
    assert [message in text for text in texts] == [True] * 9


def test_output_that_is_not_finite_is_counted_and_is_no_success():
    result = evaluate(nan_off_the_clean_images, "pgd")
    assert (result.robust_accuracy, result.summary()["nonfinite"]) == (1, 20)
    assert not evaluate(MODEL.forward, "pgd").nonfinite.any()


@pytest.mark.parametrize("attack", ["race", "pgd"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.from_numpy(x.flatten(1).numpy() @ WEIGHT.numpy().T),
        lambda x: x.detach().flatten(1).numpy() @ WEIGHT.numpy().T,
    ],
)
@pytest.mark.usefixtures("without_fitted_proxies")
def test_a_model_without_a_gradient_goes_to_square(forward, attack):
    broken = WORST < 0
    result = robfast.evaluate(forward, IMAGES[broken], LABELS[broken], 0.03, attack)
    assert result.robust_accuracy == 0
    assert "Square" in result.warnings[0]


def test_constant_output_is_robust_on_the_first_class_alone():
    result = evaluate(lambda x: torch.zeros(len(x), 4), robfast.Square(queries=5))
    assert torch.equal(result.robust, LABELS == 0)


def test_a_model_that_draws_numbers_and_ignores_them_is_not_random():
    state = torch.get_rng_state()
    assert evaluate(lambda x: MODEL(x + 0 * torch.rand_like(x))).warnings == []
    assert torch.equal(state, torch.get_rng_state())


def test_eps_in_the_wrong_units():
    result = robfast.evaluate(MODEL, IMAGES * 255, LABELS, 8 / 255, bounds=(0, 255))
    assert "Did you mean 8?" in result.warnings[-1]
