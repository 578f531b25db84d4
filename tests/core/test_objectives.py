"""Each goal against linear programming on a linear model."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.sparse import block_diag

import robfast
from robfast import InputError
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(80, classes=6)
WEIGHT = MODEL[1].weight.detach().double().numpy()
TARGETS = (LABELS + 1 + torch.arange(80) % 5) % 6


def clear_lead(logits, labels):
    """A wrong class must lead by 0.5."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return own + 0.5 - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def ways(goal, index):
    """Each way to reach the goal, as pairs of a class that must beat another."""
    label = int(LABELS[index])
    others = [c for c in range(6) if c != label]
    if "target" in goal:
        target = int(torch.as_tensor(goal["target"]).expand(80)[index])
        return [[(target, c) for c in range(6) if c != target]]
    if "top" in goal:
        return [[(c, label) for c in team] for team in combinations(others, goal["top"])]
    guards = {label, goal.get("reject", label)}
    return [[(c, guard) for guard in guards] for c in others if c not in guards]


def best_leads(goal, eps, points=IMAGES):
    """For each image, the most by which the goal can be reached."""

    # One program with a block for each way of each image, whose last variable is its lead.
    blocks, box, owners = [], [], []
    for index, x in enumerate(points.flatten(1).double().numpy()):
        for pairs in ways(goal, index):
            blocks.append(
                np.array([[*(WEIGHT[loser] - WEIGHT[winner]), 1] for winner, loser in pairs])
            )
            box += [*zip((x - eps).clip(0), (x + eps).clip(max=1), strict=True), (None, None)]
            owners.append(index)
    rows, leads = block_diag(blocks), np.full(len(points), -np.inf)
    found = linprog(([0] * 36 + [-1]) * len(blocks), rows, np.zeros(rows.shape[0]), bounds=box)
    np.maximum.at(leads, owners, found.x[36::37])
    return torch.tensor(leads) - 0.5 * ("margin" in goal)


GOALS = {
    "targets": ({"target": TARGETS}, 0.12),
    "one target": ({"target": 2}, 0.12),
    "top 2": ({"top": 2}, 0.06),
    "top 3": ({"top": 3}, 0.08),
    "reject": ({"reject": 1}, 0.04),
    "margin": ({"margin": clear_lead}, 0.05),
}
goals = pytest.mark.parametrize(("goal", "eps"), GOALS.values(), ids=GOALS)


@goals
def test_the_race_is_exact(goal, eps, device):
    result = robfast.evaluate(MODEL, IMAGES, LABELS, eps, device=device, **goal)
    assert torch.equal(result.clean, best_leads(goal, 0) <= 0)
    assert torch.equal(result.robust, best_leads(goal, eps) <= 0)
    assert torch.equal(result.robust, best_leads(goal, 0, result.adversarial) <= 0)
    assert 10 < result.robust.sum() < 70
    assert not result.warnings
    assert result.backwards[1:].median() < 60


@goals
def test_a_curve_is_near_exact(goal, eps):
    found = robfast.curve(MODEL, IMAGES, LABELS, **goal)
    assert (best_leads(goal, 0, found.adversarial) > 0).all()
    assert (found.distances[best_leads(goal, 0.97 * eps) > 0] > eps).sum() <= 1


@goals
@pytest.mark.parametrize(
    "attack", ["pgd", "apgd-ce", "cr", "fab-t", "fab", robfast.Square(queries=200)]
)
def test_other_attacks_and_perturb_pursue_it(goal, eps, attack):
    possible = best_leads(goal, eps) > 0
    fallen = ~robfast.evaluate(MODEL, IMAGES, LABELS, eps, attack, **goal).robust
    assert not (fallen & ~possible).any()
    assert fallen.sum() > 0.3 * possible.sum()
    if attack == "pgd":
        points = robfast.perturb(MODEL, IMAGES, LABELS, eps, robfast.PGD(steps=20), **goal)
        assert (best_leads(goal, 0, points) > 0).sum() > 0.8 * possible.sum()


@pytest.mark.parametrize("name", ["targets", "top 2", "reject"])
def test_a_softmax_changes_no_count(name):
    goal, eps = GOALS[name]
    result = robfast.evaluate(lambda x: MODEL(x).softmax(1), IMAGES, LABELS, eps, **goal)
    assert torch.equal(result.robust, best_leads(goal, eps) <= 0)


@pytest.mark.parametrize(
    ("goal", "words"),
    [
        ({"target": 6}, "classes end at 5"),
        ({"target": [1, 2]}, "one for each of the 80"),
        ({"target": 0.5}, "class numbers"),
        ({"top": 6}, "below the model's 6"),
        ({"top": 2, "reject": 1}, "give one of"),
        ({"margin": lambda z, y: z}, "one number per image"),
        ({"margin": lambda z, y: z.argmax(1) == y}, "not a verdict"),
        ({"target": 1, "attack": "apgd-t"}, "the goal leaves 2"),
    ],
)
def test_a_goal_that_does_not_fit_is_refused(goal, words):
    with pytest.raises(InputError, match=words):
        robfast.evaluate(MODEL, IMAGES, LABELS, 0.1, **goal)


@pytest.mark.parametrize("option", ["--target 2", "--top 2", "--reject 1", "--margin m.py:far"])
def test_a_folder_keeps_its_goal(run, option):
    Path("m.py").write_text("def far(z, y):\n    return z[range(len(y)), y] + 1 - z.mean(1)\n")
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.1"
    figures = json.loads(run(f"{job} {option} --out a --json")[1])
    assert 0 < figures["robust_accuracy"] < figures["clean_accuracy"]
    again = option if "margin" in option else ""
    checked = json.loads(run(f"verify a --trust --json {again}")[1])
    assert (checked["robust_accuracy"], checked["failures"]) == (figures["robust_accuracy"], {})
    assert option.split()[0][2:] in run("report a")[1]
    assert "another job (goal" in run(f"{job} --out a")[2]
    assert "(goal" in run(f"{job} --from a")[2]
    assert ("give it with --margin" in run("verify a --trust")[2]) == bool(again)
