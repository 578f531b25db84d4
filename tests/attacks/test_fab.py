import pytest
import torch

import robfast
from benchmarks import linear
from robfast.attacks.fab import FAB, UntargetedFAB
from tests import toys


@pytest.mark.usefixtures("untuned")
def test_fab_finds_verified_examples_and_counts_its_passes(device):
    model, images, labels, worst = toys.linear(30, device=device)
    rows = []
    model.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    result = robfast.evaluate(model, images, labels, 0.02, "fab-t", batch_size=16)
    assert result.forwards.sum() == sum(rows)
    assert result.backwards[1:][result.robust[1:]].unique().tolist() == [300]
    assert torch.equal(result.robust, worst > 0)
    assert (result.adversarial.double() - images).abs().max() <= 0.02
    assert model[1].weight.grad is None
    assert not result.warnings


def test_fab_warns_of_the_samples_without_a_gradient():
    model, images, labels, _ = toys.linear(6)
    result = robfast.evaluate(
        lambda x: model((x * 255).round() / 255), images, labels, 1e-4, "fab-t"
    )
    assert f"zero or not finite on {int(result.robust.sum())} of" in result.warnings[0]


@pytest.mark.usefixtures("untuned")
def test_autoattack_gives_survivors_every_stage(device):
    model, images, labels, worst = toys.linear(12, device=device)
    result = robfast.evaluate(model, images, labels, 0.02, "autoattack")
    assert torch.equal(result.robust, worst > 0)
    assert result.backwards[1:][result.robust[1:]].unique().tolist() == [100 + 300 + 300]
    assert result.forwards[result.robust].min() > 5000 + 700


@pytest.mark.parametrize("norm", toys.RADII)
@pytest.mark.parametrize("attack", [FAB(steps=20), UntargetedFAB(steps=20, runs=2)], ids=["t", "u"])
def test_fab_breaks_a_linear_model_wherever_the_boundary_is_well_within_eps(attack, norm):
    (model, images, labels, _), eps = toys.linear(), toys.RADII[norm]
    exact = linear.smallest_distances(model, images, labels, norm)
    robust = robfast.evaluate(model, images, labels, eps, attack, norm=norm).robust
    assert robust[exact > eps].all()
    assert not robust[exact < 0.97 * eps].any()
    assert 5 < robust.sum() < 55


@pytest.mark.usefixtures("untuned")
def test_untargeted_fab_takes_a_gradient_for_each_wrong_class():
    result = robfast.evaluate(*toys.wavy(), 1e-4, UntargetedFAB(steps=3))
    assert result.backwards[1:][result.robust[1:]].unique().tolist() == [3 * 4]
