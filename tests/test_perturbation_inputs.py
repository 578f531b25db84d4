"""What `perturb` takes, and that it attacks the model as it is now."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import robfast
from robfast import InputError
from robfast.core.norms import THREATS
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(32)


def gain(model, points, labels=LABELS):
    return (cross_entropy(model(points), labels) - cross_entropy(model(IMAGES), labels)).item()


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten())
        self.head, self.sign = nn.Linear(64, 4), 1.0

    def forward(self, x):
        return self.sign * self.head(self.body(x))


@pytest.mark.parametrize("tune", ["auto", "frozen"])
def test_a_changed_attribute_or_layer_is_seen(tune):
    torch.manual_seed(0)
    model = Tasks()
    for change in ({}, {"sign": -1.0}, {"head": nn.Linear(64, 9)}):
        for name, value in change.items():
            setattr(model, name, value)
        ours, plain = (
            gain(model, robfast.perturb(model, IMAGES, LABELS, 0.1, seed=0, tune=kind))
            for kind in (tune, "off")
        )
        assert ours == pytest.approx(plain, rel=0.02)


def test_the_callers_next_pass_has_a_new_draw():
    draws = []

    def noisy(x):
        draws.append(torch.randn(()).item())
        return MODEL(x) + draws[-1]

    noisy(robfast.perturb(noisy, IMAGES, LABELS, 0.1))
    assert len(set(draws)) == len(draws)


def test_soft_labels_raise_their_own_cross_entropy():
    soft = 0.6 * one_hot(LABELS, 4) + 0.4 * one_hot(LABELS.flip(0), 4)
    x = IMAGES.clone().requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(MODEL(x), soft), x)
    points = robfast.perturb(MODEL, IMAGES, soft, 0.1, "fgsm")
    torch.testing.assert_close(points, (IMAGES + 0.1 * slope.sign()).clamp(0, 1))
    with pytest.raises(InputError, match="soft labels need one of"):
        robfast.perturb(MODEL, IMAGES, soft, 0.1, "race")


@pytest.mark.parametrize("attack", ["pgd", "race"])
def test_no_labels_means_the_models_own(attack):
    own, given = (robfast.perturb(MODEL, IMAGES, y, 0.1, attack, seed=0) for y in (None, LABELS))
    assert torch.equal(own, given)


@pytest.mark.parametrize("norm", toys.RADII)
@pytest.mark.parametrize("attack", ["pgd", robfast.APGD(steps=10), "race"])
def test_each_sample_may_have_its_own_radius(norm, attack):
    radii = toys.RADII[norm] * torch.linspace(0, 2, 32)
    points = robfast.perturb(MODEL, IMAGES, LABELS, radii, attack, norm=norm)
    distances = THREATS[norm](1).distances(points, IMAGES)
    assert (distances[1:] <= radii[1:]).all()
    assert torch.equal(points[0], IMAGES[0])
    assert (distances >= 0.5 * radii).all()


@pytest.mark.parametrize("entry", [robfast.perturb, robfast.evaluate])
def test_radii_that_fit_both_samples_and_columns_are_refused(entry):
    radii = torch.linspace(0.01, 0.1, 6)
    with pytest.raises(InputError, match=r"\(6, 1, 1, 1\) gives one for each sample"):
        entry(MODEL, IMAGES[:6], LABELS[:6], radii)
    entry(MODEL, IMAGES[:6], LABELS[:6], radii[None])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 1, 1)])
def test_an_own_loss_gets_the_output_as_the_model_gives_it(shape):
    def model(x):
        return MODEL(x)[:, 0].sigmoid().view(shape)

    def error(outputs, wanted):
        assert outputs.ndim == len(shape)
        return outputs.flatten() - wanted

    points = robfast.perturb(model, IMAGES, torch.rand(32), 0.05, loss=error)
    assert (model(points) > model(IMAGES)).all()


def test_an_own_loss_gets_the_logits_among_several_outputs():
    def loss(logits, labels):
        return cross_entropy(logits, labels, reduction="none")

    both, alone = (
        robfast.perturb(model, IMAGES, LABELS, 0.05, seed=0, loss=loss, tune="off")
        for model in (lambda x: (x.flatten(1), MODEL(x)), MODEL)
    )
    assert torch.equal(both, alone)


@pytest.mark.parametrize("name", ["margin", "loss"])
def test_a_function_with_other_arguments_is_refused(name):
    with pytest.raises(InputError, match=f"{name} must be a function of"):
        robfast.perturb(MODEL, IMAGES, LABELS, 0.1, **{name: lambda a, b, c, d: a})
