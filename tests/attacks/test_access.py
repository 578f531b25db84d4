"""Attacks that may only query the model."""

from collections import Counter

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError

EPS = 0.02


def linear():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).requires_grad_(False)
    model[1].weight.normal_()
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    images = 0.3 + 0.4 * torch.rand(12, 1, 4, 4)
    return model, images, model(images).argmax(1)


def exactly_robust(model, images):
    return model(images).diff()[:, 0].abs() > EPS * model[1].weight.diff(dim=0).abs().sum()


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_queries_find_a_linear_models_examples_within_the_budget(access):
    (model, images, labels), asked = linear(), Counter()

    def hidden(x):
        assert not x.requires_grad
        asked["rows"] += len(x)
        return model(x).argmax(1) if access == "labels" else model(x)

    result = robfast.evaluate(hidden, images, labels, EPS, access=access, queries=400)
    assert torch.equal(result.robust, exactly_robust(model, images))
    assert 0 < result.robust_accuracy < 1
    assert result.forwards[1:].max() <= 400
    assert result.forwards.sum() == asked["rows"]
    assert not result.backwards.any()
    assert "queries" in result.plot().axes[-1].get_xlabel()


def test_the_race_turns_to_labels_when_scores_never_move(monkeypatch):
    model, images, labels = linear()
    broken = ~exactly_robust(model, images)
    weight, bias = model[1].weight.numpy(), model[1].bias.numpy()

    def votes(x):
        """Its scores never enter torch, so no bridge can reach them."""
        return torch.eye(2)[(x.detach().flatten(1).numpy() @ weight.T + bias).argmax(1)]

    fitted = robfast.evaluate(votes, images[broken], labels[broken], EPS)
    assert fitted.robust_accuracy == 0
    assert "a linear fit" in fitted.proxies[0].description

    monkeypatch.setattr("robfast.search.proxies.finding.MOST_REGRESSED", 0)
    result = robfast.evaluate(votes, images[broken], labels[broken], EPS)
    assert result.robust_accuracy == 0
    assert "needs no gradient (RayS" in result.warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"access": "labels", "norm": "L2"}, "Linf alone"),
        ({"queries": 100}, "needs access"),
        ({"access": "scores", "attack": "pgd"}, "its own attack"),
    ],
)
def test_what_queries_cannot_do_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        robfast.evaluate(*linear(), EPS, **settings)


def test_the_command_keeps_the_budget_in_its_folder(run):
    status, out, err = run("evaluate -n 4 --access labels --queries 30 --out r")
    assert status == 0, err
    assert "queries of labels" in out
    assert robfast.load("r").forwards[1:].max() <= 30
    assert run("verify r")[0] == 0


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
@pytest.mark.parametrize("goal", ["target", "reject"])
def test_class_numbers_may_go_beyond_the_labels(goal, dtype):
    def predict(x):
        brightness = x.mean((1, 2, 3))
        return torch.where(brightness > 0.51, 9, 2).to(dtype)

    images, labels = torch.full((2, 1, 4, 4), 0.5), torch.tensor([2, 2])
    result = robfast.evaluate(
        predict, images, labels, EPS, access="labels", queries=50, **{goal: 9}
    )
    assert result.robust_accuracy == (goal == "reject")
    assert "at most 50 queries per image" in result.methods()


def test_survivors_of_names_another_access_or_goal(tmp_path):
    robfast.evaluate(*linear(), EPS, "fgsm", out=tmp_path)
    with pytest.raises(InputError, match='has access="labels"'):
        robfast.evaluate(*linear(), EPS, access="labels", survivors_of=tmp_path)
    with pytest.raises(InputError, match="another goal or threat"):
        robfast.evaluate(*linear(), EPS, target=1, survivors_of=tmp_path)
