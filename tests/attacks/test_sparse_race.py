"""The race in L0 and for a patch: on tasks, for a hidden target, and as `perturb`'s default."""

import pytest
import torch
from torch import nn

import robfast
from robfast import bundled
from tests import toys

SIZES = {"L0": 4, "patch": 2}


def largest_rises(weights, images, norm):
    """Of each output of a linear model with 6 × 6 inputs, by enumeration."""
    weights = weights.detach().view(-1, 6, 6)
    gains = torch.maximum(weights * (1 - images), -weights * images)
    if norm == "L0":
        return gains.flatten(2).topk(SIZES[norm]).values.sum(2)
    return nn.functional.avg_pool2d(gains, 2, stride=1, divisor_override=1).amax((2, 3))


@pytest.mark.parametrize("norm", SIZES)
def test_a_regression_gets_its_exact_worst_error(norm):
    model, images, *_ = toys.linear(n=4)
    weights = model[1].weight
    exact = largest_rises(torch.cat([weights, -weights]), images, norm).amax(1)
    result = robfast.evaluate(
        model, images, None, SIZES[norm], norm=norm, task="regression", effort="fast"
    )
    assert result.metrics["mean_error"].attacked == pytest.approx(float(exact.mean()), rel=1e-4)


@pytest.mark.parametrize("norm", SIZES)
def test_an_embedding_is_not_taken_for_a_model_without_gradients(norm):
    model, images, *_ = toys.linear(n=3)
    result = robfast.evaluate(
        model, images, None, SIZES[norm], norm=norm, task="embedding", effort="fast"
    )
    assert not result.warnings
    assert result.metrics["cosine"].attacked < 0.5


class TwoRivals(nn.Module):
    """Class 1 leads the wrong classes wherever a patch starts, and cannot win. Class 2 can, but
    only with a white square at one position, which no slope at the clean image shows."""

    def forward(self, x):
        match = 2 * x[:, 0, 7:9, 4:6].mean((1, 2)) - 1
        corner = x[:, 0, :2, :2].mean((1, 2)) - 0.5
        hidden = match**9 + 0.2 * (x - 0.5).sum((1, 2, 3)) - 0.2
        return torch.stack([torch.ones_like(match), 0.9 + 0.15 * corner, hidden], 1)


def test_a_patch_finds_the_position_that_serves_a_trailing_class():
    images = torch.full((4, 1, 12, 12), 0.5)
    result = robfast.evaluate(TwoRivals(), images, [0] * 4, 2, norm="patch", tune="off")
    assert not result.robust.any()


class Counted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.rows = 0

    def forward(self, x):
        self.rows += len(x)
        return self.model(x)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "size"), [("L0", 8), ("patch", 7)])
def test_perturb_is_as_strong_as_the_fast_race_in_its_passes(norm, size):
    model = bundled.model()
    images, labels = (part[:10] for part in bundled.data())
    perturbed, evaluated = Counted(model), Counted(model)
    points = robfast.perturb(perturbed, images, labels, size, norm=norm, seed=0, tune="off")
    race = robfast.evaluate(evaluated, images, labels, size, norm=norm, effort="fast", tune="off")
    assert (model(points).argmax(1) == labels).sum() <= race.robust.sum() + 1
    assert perturbed.rows <= 1.25 * evaluated.rows


@pytest.mark.slow
@pytest.mark.parametrize("norm", SIZES)
def test_perturb_maximises_a_loss_of_ones_own(norm):
    model, images, *_ = toys.linear(n=4)
    clean = model(images).detach()
    points = robfast.perturb(
        model,
        images,
        clean,
        SIZES[norm],
        norm=norm,
        seed=0,
        loss=lambda new, old: (new - old)[:, 0],
    )
    exact = largest_rises(model[1].weight, images, norm)
    torch.testing.assert_close((model(points) - clean)[:, 0], exact[:, 0])


class Misleading(nn.Module):
    """Each pixel's slope at grey leads to a local maximum. Two corner pixels, moved against their
    slopes, do better."""

    def forward(self, x):
        change = 2 * x.flatten(1) - 1
        usual = 0.45 * change.clamp(min=0).sum(1) + 0.01 * change.sum(1)
        hidden = 0.55 * (change[:, :2] < -0.9).sum(1)
        return torch.stack([torch.ones_like(usual), usual + hidden], 1)


def test_swaps_find_pixels_that_no_gradient_leads_to():
    images = torch.full((3, 1, 4, 4), 0.5)
    assert not robfast.evaluate(Misleading(), images, [0] * 3, 2, norm="L0").robust.any()
