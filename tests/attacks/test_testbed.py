"""Published models, where the peers' own code gives the counts to match."""

import pytest
import torch

import robfast

pytestmark = pytest.mark.slow


def test_cr_matches_its_authors(testbed, device):
    result = robfast.evaluate(
        *testbed.load("cifar-cnn-mix"), attack="cr", tune="off", device=device
    )
    assert result.clean.sum() == 681
    assert abs(result.robust.sum() - 123) <= 3


def test_the_default_attack_beats_autoattack_on_a_rugged_model(testbed, device):
    result = robfast.evaluate(*testbed.load("mnist-cnn-adv"), device=device)
    assert result.robust.sum() <= 708 + 2
    assert not result.warnings


def test_thorough_breaks_half_of_what_only_a_solver_broke(testbed, device):
    result = robfast.evaluate(*testbed.load("mnist-cnn-hard"), effort="thorough", device=device)
    assert result.robust.sum() <= 10


def test_the_default_attack_is_within_three_of_a_solvers_exact_count(testbed, device):
    model, images, labels, eps = job = testbed.load("mnist-certified")
    result = robfast.evaluate(*job, device=device)
    assert 6367 <= result.robust.sum() <= 6370
    x, y = images[result.robust].requires_grad_(), labels[result.robust]
    for target in range(10):  # no survivor falls to one plain step
        logits = model(x)
        (slope,) = torch.autograd.grad(
            (logits[:, target] - logits.gather(1, y[:, None])[:, 0]).sum(), x
        )
        assert torch.equal(model((x + eps * slope.sign()).clamp(0, 1)).argmax(1), y)


def test_segmentation_beats_sea_in_a_twentieth_of_its_passes(testbed, device):
    result = robfast.evaluate(*testbed.load("camvid-small"), task="segmentation", device=device)
    assert result.metrics["pixel_accuracy"].attacked <= 0.57
    assert (result.forwards + result.backwards).float().mean() <= 120
