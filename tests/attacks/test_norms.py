"""L2 and L1 from end to end, against a linear model's exact answer."""

import pytest
import torch

import robfast
from benchmarks import linear
from robfast import InputError
from robfast.core.norms import THREATS
from tests import toys

norms = pytest.mark.parametrize("norm", ["L2", "L1"])
ATTACKS = {
    "race": "race",
    "apgd-ce": robfast.APGD(steps=30),
    "apgd-t": robfast.APGD(steps=30, loss="dlr-t"),
    "pgd": "pgd",
    "square": robfast.Square(queries=400),
}


def lengths(result, images, norm):
    change = (result.adversarial.double() - images.cpu().double()).flatten(1)
    return torch.linalg.vector_norm(change, THREATS[norm].order, 1)


@pytest.mark.usefixtures("tuned")
@norms
@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_the_race_is_exact_on_a_linear_model(norm, effort, device):
    (model, images, labels, _), eps = toys.linear(200), toys.RADII[norm]
    exact = linear.exactly_robust(model, images, labels, eps, norm)
    result = robfast.evaluate(model.to(device), images, labels, eps, norm=norm, effort=effort)
    assert torch.equal(result.robust, exact)
    assert 30 < exact.sum() < 170


@norms
@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_finds_most_examples_and_each_is_allowed(norm, name):
    (model, images, labels, _), eps = toys.linear(), toys.RADII[norm]
    exact = linear.exactly_robust(model, images, labels, eps, norm)
    result = robfast.evaluate(model, images, labels, eps, ATTACKS[name], norm=norm)
    found = result.adversarial
    assert lengths(result, images, norm).max() <= eps
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(model(found).argmax(1) == labels, result.robust)
    assert (~result.robust).sum() >= (0.5 if name == "square" else 0.8) * (~exact).sum()


@norms
def test_the_back_ends_agree_on_a_whole_evaluation(norm):
    model, images, labels, _ = toys.linear(20)
    cpp, eager = (
        robfast.evaluate(model, images, labels, toys.RADII[norm], norm=norm, backend=name)
        for name in ("cpp", "eager")
    )
    assert torch.equal(cpp.robust, eager.robust)
    torch.testing.assert_close(cpp.adversarial, eager.adversarial, atol=1e-3, rtol=0)


@norms
def test_eps_is_in_the_units_of_the_bounds(norm):
    (model, images, labels, _), eps = toys.linear(), toys.RADII[norm]
    result = robfast.evaluate(model, 255 * images, labels, 255 * eps, norm=norm, bounds=(0, 255))
    assert torch.equal(result.robust, linear.exactly_robust(model, images, labels, eps, norm))
    assert lengths(result, 255 * images, norm).max() <= 255 * eps


@norms
def test_a_ball_that_holds_every_image_breaks_them_all(norm):
    assert not robfast.evaluate(*toys.linear()[:3], 1e6, norm=norm).robust.any()


@pytest.mark.parametrize("attack", ["cr", "acg"])
def test_cr_and_acg_take_l2_and_refuse_l1_by_name(attack):
    model, images, labels, _ = toys.linear(20)
    result = robfast.evaluate(model, images, labels, 0.25, attack, norm="L2")
    assert lengths(result, images, "L2").max() <= 0.25
    assert (result.robust != linear.exactly_robust(model, images, labels, 0.25, "L2")).sum() <= 1
    with pytest.raises(InputError, match=f"{attack} has no L1 form"):
        robfast.evaluate(model, images, labels, 0.25, attack, norm="L1")


@norms
def test_only_linf_has_a_default_radius(norm):
    with pytest.raises(InputError, match="give eps"):
        robfast.evaluate(*toys.wavy(), norm=norm)


def test_the_wide_phases_of_apgd_leave_no_margin_from_outside_the_ball():
    model, images, labels, _ = toys.linear()
    attack = robfast.APGD(steps=10)
    result = robfast.evaluate(model, images, labels, toys.RADII["L1"], attack, norm="L1")
    assert result.robust.any()
    assert (result.margin[result.robust] > 0).all()
