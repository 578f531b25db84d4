import pytest
import torch

import robfast
from robfast import InputError, attacks
from tests import toys


def test_fab_finds_verified_examples_and_counts_its_passes(device):
    pytest.importorskip("pyautoattack")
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
    pytest.importorskip("pyautoattack")
    model, images, labels, _ = toys.linear(6)
    result = robfast.evaluate(
        lambda x: model((x * 255).round() / 255), images, labels, 1e-4, "fab-t"
    )
    assert f"zero or not finite on {int(result.robust.sum())} of" in result.warnings[0]


def test_autoattack_gives_survivors_every_stage(device):
    pytest.importorskip("pyautoattack")
    model, images, labels, worst = toys.linear(12, device=device)
    result = robfast.evaluate(model, images, labels, 0.02, "autoattack")
    assert torch.equal(result.robust, worst > 0)
    assert result.backwards[1:][result.robust[1:]].unique().tolist() == [100 + 300 + 300]
    assert result.forwards[result.robust].min() > 5000 + 700


def test_a_missing_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(attacks, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install pyautoattack"):
        robfast.evaluate(*toys.wavy(), attack="autoattack")


def test_noise_goes_on_after_fab():
    pytest.importorskip("pyautoattack")
    pgd, fab = robfast.PGD(steps=2), attacks.FAB(steps=1, targets=1)
    model, images, labels = toys.wavy()
    split, whole = (
        robfast.evaluate(model, images, labels, 1e-3, parts, trace=True)
        for parts in ([pgd, fab, pgd], [pgd, pgd])
    )
    survivor = int(split.robust.nonzero()[0])
    ours, expected = (result.trace[result.trace["sample"] == survivor] for result in (split, whole))
    assert ours["run"].tolist() == [0, 0, 0, 1, 1, 1]
    assert ours["loss"] == pytest.approx(expected["loss"], abs=1e-6)
