import copy

import pytest
import torch

import robfast
from robfast.attacks.fab import UntargetedFAB
from robfast.compat import AutoAttack, CRAttack, torchattacks
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(60)
TYPES = [torch.float16, torch.bfloat16, torch.float64]
pytestmark = pytest.mark.usefixtures("untuned")


def in_type(dtype):
    return copy.deepcopy(MODEL).to(dtype), IMAGES.to(dtype)


def distance(points, images, order=torch.inf):
    return (points.double() - images.double()).flatten(1).norm(order, 1).max()


@pytest.mark.parametrize("dtype", [*TYPES, torch.float32])
@pytest.mark.parametrize(("name", "order"), [("PGD", torch.inf), ("PGDL2", 2), ("FAB", torch.inf)])
def test_examples_have_the_images_type_and_are_in_the_ball(name, order, dtype):
    model, images = in_type(dtype)
    points = getattr(torchattacks, name)(model, eps=0.03)(images, LABELS)
    assert points.dtype == dtype
    assert 0.02 < distance(points, images, order) <= 0.03
    if name == "FAB":
        is_right = model(points).argmax(1) == LABELS
        assert torch.equal(points[is_right], images[is_right])
        unrounded = robfast.evaluate(model, images, LABELS, 0.03, UntargetedFAB(steps=10))
        assert is_right.sum() <= unrounded.robust.sum() + 2


@pytest.mark.parametrize("dtype", TYPES)
def test_the_log_and_the_labels_are_true_of_the_returned_images(dtype, capsys):
    model, images = in_type(dtype)
    adversary = AutoAttack(model, eps=0.03, version="custom", attacks_to_run=["fab-t"])
    adversary.fab.n_iter = 5
    points, predictions = adversary.run_standard_evaluation(images, LABELS, return_labels=True)
    assert torch.equal(predictions, model(points).argmax(1))
    share = (predictions == LABELS).double().mean()
    assert f"robust accuracy: {share:.2%}" in capsys.readouterr().out
    points = CRAttack(model, 0.03, 6, 3).run_standard_evaluation(images, LABELS)
    assert distance(points, images) <= 0.03
    share = float((model(points).argmax(1) == LABELS).double().mean())
    assert f"Robust accuracy: {round(100 * share, 2)}%" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["PGD", "APGD"])
def test_normalised_black_and_white_are_accepted(name, dtype):
    images = ((IMAGES.round() - 0.485) / 0.229).to(dtype)
    model = in_type(dtype)[0]
    attack = getattr(torchattacks, name)(model, eps=0.2)
    attack.set_normalization_used([0.485], [0.229])
    points = attack(images, model(images).argmax(1))
    assert points.dtype == dtype
    assert 0.15 < 0.229 * distance(points, images) <= 0.2 + 1e-6


def test_torchattacks_returns_on_the_models_device(monkeypatch):
    monkeypatch.setattr(torchattacks, "perturb", lambda model, images, *_, **__: images)
    assert torchattacks.PGD(copy.deepcopy(MODEL).to("meta"))(IMAGES, LABELS).is_meta
