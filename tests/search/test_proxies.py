"""Defences around a linear model. Most keep its classes, so the exact figure is known."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import robfast
from robfast import tasks
from tests import toys

EPS = 0.05
MODEL, IMAGES, LABELS, WORST = toys.linear(24, eps=EPS)
CLASSES = 4
EXACT = WORST > 0


def pushed_back(x):
    """Moves each image away from the boundary, by more than an attack moves it."""
    predicted = MODEL(x.data).argmax(1)
    shift = torch.zeros_like(x, requires_grad=True)
    with torch.enable_grad():
        own_logit = functional.nll_loss(MODEL(x.detach() + shift), predicted, reduction="sum")
        (slope,) = torch.autograd.grad(own_logit, shift)
    return MODEL(x.detach() - 2 * slope + 0.001 * (x - x.detach()).flip(3))


def by_table(x):
    return torch.eye(CLASSES)[MODEL(x).max(1).indices]


def by_one_hot(x):
    return functional.one_hot(MODEL(x).argmax(1), CLASSES).float()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def members():
    torch.manual_seed(0)
    networks = [nn.Sequential(nn.Flatten(), nn.Linear(36, CLASSES, bias=False)) for _ in range(3)]
    for scale, network in zip((1, 5, 0.2), networks, strict=True):
        network[1].weight.data = scale * MODEL[1].weight.data
    return networks


MEMBERS = members()


def by_vote(x):
    votes = torch.zeros(len(x), CLASSES)
    for member in MEMBERS:
        votes.scatter_add_(1, member(x).argmax(1, keepdim=True), torch.ones(len(x), 1))
    return votes


def by_mode(x):
    choice = torch.stack([member(x).argmax(1) for member in MEMBERS]).mode(0).values
    return functional.one_hot(choice, CLASSES).float()


def by_nearest(x):
    """Each class's weights are its one stored neighbour, among decoys that never win."""
    bank = torch.cat([MODEL[1].weight.data, 0.5 * MODEL[1].weight.data])
    nearest = (x.flatten(1) @ bank.T).argsort(1, descending=True)[:, :1]
    return functional.one_hot(torch.arange(CLASSES).repeat(2)[nearest], CLASSES).sum(1).float()


KEEP_THE_CLASS = {
    "table": by_table,
    "one-hot": by_one_hot,
    "vote": by_vote,
    "mode": by_mode,
    "nearest": by_nearest,
    "wrong backward": lambda x: MODEL(Reversed.apply(x)),
    "data": lambda x: MODEL(x).data,
}


def evaluate(model, **options):
    return robfast.evaluate(model, IMAGES, LABELS, EPS, **options)


@pytest.mark.parametrize("name", KEEP_THE_CLASS)
def test_a_defence_that_keeps_the_class_gets_the_exact_figure(name):
    model = KEEP_THE_CLASS[name]
    result = evaluate(model, effort="fast")
    assert 4 < EXACT.sum() < 20
    assert torch.equal(result.robust, EXACT)
    assert torch.equal(model(result.adversarial).argmax(1) == LABELS, EXACT)
    assert result.forwards[1:][~EXACT[1:]].max() < 100


def test_the_classifier_inside_a_test_time_defence_is_attacked():
    result = evaluate(pushed_back, effort="fast")
    assert result.robust.sum() <= EXACT.sum()
    assert evaluate(pushed_back, attack="pgd").robust.sum() > EXACT.sum() + 3
    assert "test_proxies.py:" in result.proxies[0].description or "layer" in str(result.proxies[0])


@pytest.mark.parametrize("norm", ["L2", "L1", "L0"])
def test_proxies_serve_other_threats(norm):
    job = IMAGES, LABELS, toys.RADII.get(norm, 1)
    plain = robfast.evaluate(MODEL, *job, norm=norm, effort="fast")
    defended = robfast.evaluate(by_table, *job, norm=norm, effort="fast")
    assert torch.equal(defended.robust, plain.robust)


def test_a_curve_through_a_proxy_is_near_the_true_one():
    true = robfast.curve(MODEL, IMAGES[:8], LABELS[:8]).distances
    curve = robfast.curve(by_table, IMAGES[:8], LABELS[:8])
    assert (curve.distances < 1.03 * true).all()
    assert sum(proxy.samples for proxy in curve.proxies) > 0


def test_a_task_is_attacked_through_soft_thresholds():
    def spikes(x):
        return MODEL((x > 0.5).float())

    images = 0.5 + (IMAGES - 0.5) / 20  # so that every pixel can be flipped
    result = robfast.evaluate(spikes, images, None, EPS, task=tasks.Regression())
    weights = MODEL[1].weight.data
    flips = (1 - 2 * (images > 0.5).float().flatten(1))[:, None] * weights
    worst = torch.maximum(flips.clamp(min=0).sum(2), -flips.clamp(max=0).sum(2)).amax(1)
    assert result.proxies
    assert result.metrics["mean_error"].attacked > 0.98 * worst.mean()


def test_neurons_whose_gradient_exists_only_in_training_are_attacked_in_that_mode():
    class Neurons(nn.Module):
        def forward(self, x):
            return x if self.training else torch.tensor(x.tolist()).flatten(1)[:, None]

    model = nn.Sequential(Neurons(), nn.Dropout(), MODEL).eval()
    result = evaluate(model, effort="fast")
    assert torch.equal(result.robust, EXACT)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("model", [MODEL, lambda x: MEMBERS[0](x) + 0.1 * MEMBERS[1](x.flip(3))])
def test_a_plain_network_or_a_sum_of_them_holds_no_contest(model):
    result = evaluate(model)
    assert result.proxies == ()
    assert result.forwards[0] < 300


def test_what_was_found_is_told_and_stored(tmp_path, capsys):
    result = evaluate(by_vote, effort="fast", out=tmp_path)
    first = result.proxies[0]
    assert " at test_proxies.py:" in first.description
    assert sum(proxy.samples for proxy in result.proxies) == (~EXACT).sum()
    assert str(first) in capsys.readouterr().err
    assert str(first) in result.methods()
    assert robfast.load(tmp_path).proxies == result.proxies
    assert not any("Square" in warning for warning in result.warnings)
