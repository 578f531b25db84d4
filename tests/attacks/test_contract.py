"""What holds for every attack."""

import copy

import pytest
import torch
from torch import nn

import robfast
from robfast import ACG, APGD, CR, PGD
from robfast.attacks import cascade
from tests import toys

ATTACKS = {
    "race": "race",
    "square": robfast.Square(queries=150),
    "cr": CR(steps=30, rounds=2),
    "cr-paper": CR(steps=30, rounds=2, form="paper"),
    "acg": ACG(steps=4, runs=3),
    "apgd-ce": APGD(steps=15),
    "apgd-t": APGD(steps=10, loss="dlr-t"),
    "pgd": PGD(steps=10),
    "fgsm": "fgsm",
    "cascade": [PGD(steps=2), APGD(steps=10, loss="margin-t")],
}
WITHOUT_NOISE = ["fgsm"]
EPS = 0.02


@pytest.fixture(params=ATTACKS)
def attack(request):
    return ATTACKS[request.param]


def same(a, b):
    fields = ("clean", "robust", "thin", "forwards", "backwards", "adversarial")
    return all(torch.equal(getattr(a, name), getattr(b, name)) for name in fields)


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize("eps", [8 / 255, 0.01, 0.3, 1.0])
def test_examples_are_in_the_ball_and_fool_the_model(attack, eps, device):
    model, images, labels = toys.wavy(device=device)
    labels[:3] = (labels[:3] + 1) % 5
    result = robfast.evaluate(model, images, labels, eps, attack)
    found = result.adversarial
    assert (found.double() - images.double()).abs().max() <= eps
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal((model(found).argmax(1) == labels).cpu(), result.robust)
    assert result.clean.tolist() == [False] * 3 + [True] * 21
    untouched = result.robust | ~result.clean
    assert not untouched.all()
    assert torch.equal(found[untouched], images[untouched])


@pytest.mark.usefixtures("tuned")
def test_no_provably_robust_sample_falls(attack, device):
    model, images, labels, worst = toys.linear(device=device)
    result = robfast.evaluate(model, images, labels, EPS, attack)
    assert result.robust[worst > 0].all()
    assert (~result.robust).sum() >= 0.5 * (worst < 0).sum()


@pytest.mark.parametrize("attack", ["cr", APGD(loss="margin-t"), "apgd-t"], ids=str)
def test_targeted_attacks_find_a_linear_models_exact_robust_set(attack, device):
    model, images, labels, worst = toys.linear(classes=4, device=device)
    assert 10 < (worst > 0).sum() < 50
    if attack == "cr":
        attack = CR(targets=3)
    assert torch.equal(robfast.evaluate(model, images, labels, EPS, attack).robust, worst > 0)


def test_batch_size_changes_nothing(attack, device):
    model, images, labels = toys.wavy(n=12, device=device)
    model = toys.RowByRow(model)
    first, *others = (
        robfast.evaluate(model, images, labels, EPS, attack, batch_size=size, tune="off")
        for size in (64, 1, 3)
    )
    assert all(same(first, other) for other in others)


def test_the_seed_decides_the_noise(attack, device):
    model, images, labels = toys.wavy(n=100, device=device)  # the race needs a close call

    def trail(seed):
        seen = []
        robfast.evaluate(
            lambda x: seen.append(x.sum().item()) or model(x), images, labels, EPS, attack, seed
        )
        return seen

    assert trail(1) == trail(1)
    assert (trail(1) == trail(2)) == (attack in WITHOUT_NOISE)


def test_every_pass_is_counted(attack, device):
    model, images, labels = toys.wavy(device=device)
    forwards, backwards = [], []

    def counted(x):
        forwards.append(len(x))
        if x.requires_grad:
            x.register_hook(lambda gradient: backwards.append(len(gradient)))
        return model(x)

    result = robfast.evaluate(counted, images, labels, EPS, attack, batch_size=5)
    assert (result.forwards.sum(), result.backwards.sum()) == (sum(forwards), sum(backwards))
    assert max(forwards) == 5


def test_eps_zero_gives_clean_accuracy(attack, device):
    model, images, labels = toys.wavy(device=device)
    labels[0] = (labels[0] + 1) % 5
    result = robfast.evaluate(model, images, labels, 0, attack)
    assert result.robust_accuracy == result.clean_accuracy == 23 / 24


@pytest.mark.usefixtures("tuned")
def test_model_inputs_and_global_state_are_left_as_found(attack, device):
    inner, images, labels = toys.wavy(device=device)
    model = nn.Sequential(nn.BatchNorm2d(3), inner, nn.Dropout(0.9), nn.Dropout()).to(device)
    model[3].eval()
    before = copy.deepcopy((model.state_dict(), images, labels, torch.get_rng_state()))
    result = robfast.evaluate(model, images, labels, EPS, attack)
    after = (model.state_dict(), images, labels, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert result.clean_accuracy == 1  # so dropout was off
    assert [m.training for m in model.modules()] == [True, True, True, True, False]
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


def test_names_with_commas_are_a_cascade():
    assert cascade("pgd, APGD-T") == cascade(["pgd", "apgd-t"])
