"""A threat and an objective from outside the package, held to a linear model's exact answer."""

import pytest
import torch
from torch import nn

import robfast
from tests import toys


class ChannelL2(robfast.Threat):
    """Each channel may move by eps in L2."""

    def distances(self, points, clean):
        return (points.double() - clean).flatten(2).norm(dim=2).amax(1)

    def project(self, points, clean, radii):
        change = (points - clean).flatten(2)
        room = 0.9999 * radii[:, None, None] / change.norm(dim=2, keepdim=True).clamp(min=1e-12)
        return (clean + (change * room.clamp(max=1)).view_as(clean)).clamp(*self.bounds)


class OutsideTolerance(robfast.Objective):
    """Any of a regressor's outputs is more than 0.5 too high or too low."""

    def margins(self, outputs, labels):
        errors = (outputs - labels).flatten(1)
        return torch.cat([0.5 - errors, 0.5 + errors], 1)


def linear(outputs):
    """The images are far enough from the pixel range's ends that it cuts no ball."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, outputs))
    model[1].weight.data.normal_()
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model, 0.3 + 0.4 * torch.rand(60, 3, 4, 4), model[1].weight.data.view(outputs, 3, 16)


def test_the_race_is_exact_in_a_new_threat():
    model, images, weight = linear(5)
    logits = model(images).detach()
    labels = logits.argmax(1)
    losses = 0.03 * (weight[labels][:, None] - weight).norm(dim=3).sum(2)
    exact = (logits.amax(1, keepdim=True) - logits >= losses).all(1)
    result = robfast.evaluate(model, images, labels, 0.03, norm=ChannelL2)
    assert 10 < exact.sum() < 50
    assert torch.equal(result.robust, exact)
    assert result.summary()["backend"] == "eager"
    assert ChannelL2(0.03).allows(result.adversarial, images).all()
    assert torch.equal(model(result.adversarial).argmax(1) == labels, exact)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.006), (ChannelL2, 0.02)])
def test_the_race_is_exact_for_a_new_objective(outputs, norm, eps):
    model, images, weight = linear(outputs)
    labels = model(images).detach() + 0.6 * torch.rand(60, outputs) - 0.3
    reach = eps * weight.norm(1 if norm == "Linf" else 2, dim=2).sum(1)
    exact = ((model(images) - labels).abs() + reach <= 0.5).all(1)
    result = robfast.evaluate(model, images, labels, eps, norm=norm, task=OutsideTolerance())
    assert 10 < exact.sum() < 58
    assert torch.equal(result.robust, exact)
    assert torch.equal(((model(result.adversarial) - labels).abs() <= 0.5).all(1), exact)
    assert not result.warnings


def test_curve_and_perturb_take_them_too():
    model, images, weight = linear(1)
    job = model, images, labels = model, images, model(images).detach()
    new, slope = {"norm": ChannelL2, "task": OutsideTolerance()}, weight.norm(dim=2).sum()
    assert robfast.curve(*job, **new).median == pytest.approx(0.5 / slope.item(), rel=0.01)
    errors = (model(robfast.perturb(*job, 0.02, **new)) - labels).abs()
    assert errors.min() > 0.9 * 0.02 * slope


def test_a_faulty_projection_is_caught():
    class TooWide(ChannelL2):
        def project(self, points, clean, radii):
            return super().project(points, clean, 2 * radii)

    with pytest.raises(robfast.RobfastError, match="mend its `project`"):
        robfast.evaluate(*toys.wavy(), 0.1, norm=TooWide)


def test_a_folder_refuses_what_it_cannot_hold(tmp_path):
    with pytest.raises(robfast.InputError, match="pickle the result"):
        robfast.evaluate(*toys.wavy(), 0.1, norm=ChannelL2, out=tmp_path)
