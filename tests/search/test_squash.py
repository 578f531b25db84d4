"""A last function that keeps the class keeps the count."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import robfast
from robfast import bundled, losses
from robfast.core.norms import Linf
from robfast.data.sources import TensorSource
from robfast.search.calibration import calibrate
from tests import toys

EPS = 0.02
SQUASHES = {
    "sigmoid": torch.sigmoid,
    "in place": lambda z: z.clone().sigmoid_(),
    "exp": torch.exp,
    "softplus": softplus,
    "tanh": lambda z: (z / 2).tanh(),
    "two softmaxes": lambda z: z.softmax(1).softmax(1),
    "votes": lambda z: z.softmax(1) + (2 * z).softmax(1),
    "cube": lambda z: z**3,
    "by hand": lambda z: 100 * z / (1 + z.abs()) - 7,
    "trailing axes": lambda z: z[..., None, None].atan().flatten(1),
}


def view_of(model, images, classes):
    source = TensorSource(images, torch.zeros(len(images), dtype=torch.long))
    return calibrate(model, source, classes, Linf(EPS), 0, images.device, 16).smoothing


@pytest.mark.parametrize("name", SQUASHES)
def test_the_robust_set_stays_exact(name, device):
    model, images, labels, worst = toys.linear(200, 10, device=device)
    result = robfast.evaluate(lambda x: SQUASHES[name](model(x)), images, labels, EPS)
    assert torch.equal(result.robust, worst > 0)
    assert not result.warnings


@pytest.mark.parametrize("name", ["sigmoid", "exp", "tanh", "votes"])
def test_a_squash_that_cannot_be_seen_into_is_stretched_out(name):
    model, images, labels, worst = toys.linear(200, 10)
    model.requires_grad_(False)
    traced = torch.jit.trace(lambda x: SQUASHES[name](model(x)), images)
    result = robfast.evaluate(traced, images, labels, EPS)
    assert view_of(traced, images, 10).stretch
    assert result.robust.sum() <= (worst > 0).sum() + 2
    assert not result.warnings


def test_members_that_each_vote_are_attacked_together():
    model, images, labels, worst = toys.linear(200, 10)
    result = robfast.evaluate(
        lambda x: sum(model(x).softmax(1) for _ in range(3)), images, labels, EPS
    )
    assert torch.equal(result.robust, worst > 0)


def test_a_squash_inside_a_loop_over_the_batch():
    model, images, labels, worst = toys.linear(40, 10)
    looped = toys.RowByRow(nn.Sequential(model, nn.Softplus()))
    assert view_of(looped, images, 10).tap
    assert torch.equal(robfast.evaluate(looped, images, labels, EPS).robust, worst > 0)


@pytest.mark.parametrize(
    "head", [lambda z: z, lambda z: z / 100, lambda z: z + 50, lambda z: z.log_softmax(1)]
)
def test_logits_are_left_alone(head):
    model, images = bundled.model(), bundled.data()[0]
    assert not view_of(lambda x: head(model(x)), images, 10).is_squashed


def test_features_that_happen_to_be_in_order_are_not_taken_for_scores():
    def model(x):  # on these images, the second feature and the second class both lead
        features = x[:, :2] + torch.tensor([0, 3])
        return torch.stack([features[:, 0] ** 3, 2 + features.sum(1)], 1)

    assert view_of(model, torch.rand(16, 4), 2).tap is None


@pytest.mark.usefixtures("untuned")
def test_margins_and_other_attacks_keep_to_the_models_own_outputs():
    model, images, labels, worst = toys.linear(60, 10)
    job = lambda x: model(x).sigmoid(), images, labels, EPS
    alone, first = (robfast.evaluate(*job, attack) for attack in ("pgd", ["pgd", "race"]))
    assert torch.equal(alone.adversarial[~alone.robust], first.adversarial[~alone.robust])
    assert worst.max() > 1 > first.margin.max()


def test_the_losses_for_probabilities_are_those_of_their_logits():
    logits, labels = torch.randn(5, 4), torch.zeros(5, dtype=torch.long)
    pairs = (losses.log_margin, losses.margin), (losses.targeted_log_margin, losses.targeted_margin)
    for of_probabilities, of_logits in pairs:
        ours = of_probabilities(logits.softmax(1), labels, labels + 1)
        torch.testing.assert_close(ours, of_logits(logits, labels, labels + 1))
