"""The engine's own promises: order, occupancy, verification, shelves."""

from dataclasses import dataclass

import pytest
import torch

import robfast
from robfast import PGD, InputError, RobfastError, losses
from robfast.attacks.run import Attack, Move, Plan, Run, Step
from robfast.core.norms import Linf
from robfast.engine import ball, loop, pool
from robfast.engine.job import Job
from robfast.model.independence import PLACES
from tests import toys


@dataclass
class Scripted(Attack):
    """Yields the given lists of runs, and keeps the outcomes."""

    script: list

    def shelves(self, classes):
        return 2

    def search(self, sample):
        self.outcomes = []
        for runs in self.script:
            self.outcomes.append((yield runs))


def slope(offset):
    """Class 1 leads by the first pixel minus the offset."""
    return lambda x: torch.stack([torch.ones_like(x[:, 0]), 1 + (x[:, 0] - offset)], 1)


def climb(sizes, start=Move.CLEAN):
    return Plan([Step(size, probe=True) for size in sizes], losses.margin, start)


def test_the_order_of_samples_changes_nothing(monkeypatch, device):
    model, images, labels = toys.wavy(n=12, device=device)
    settings = {"eps": 0.02, "attack": robfast.CR(steps=30), "batch_size": 2, "tune": "off"}
    first = robfast.evaluate(toys.RowByRow(model), images, labels, **settings)
    init = loop.Engine.__init__
    monkeypatch.setattr(loop.Engine, "__init__", lambda *a: init(*a[:-1], list(a[-1])[::-1]))
    second = robfast.evaluate(toys.RowByRow(model), images, labels, **settings)
    assert torch.equal(first.adversarial, second.adversarial)
    assert torch.equal(first.forwards, second.forwards)


@pytest.mark.usefixtures("untuned")
def test_batches_stay_full_while_samples_wait():
    model, images, labels = toys.wavy(n=400)
    sizes = []
    robfast.evaluate(
        lambda x: sizes.append(len(x)) or model(x), images, labels, 0.02, "pgd", batch_size=8
    )
    assert set(sizes[len(sizes) // 10 : len(sizes) * 8 // 10]) == {8}


@pytest.mark.usefixtures("untuned")
def test_a_cascade_attacks_only_survivors():
    model, images, labels = toys.wavy()
    weak = robfast.evaluate(model, images, labels, 0.02, PGD(steps=1))
    both = robfast.evaluate(model, images, labels, 0.02, [PGD(steps=1), "apgd-t"])
    assert torch.equal(both.forwards[~weak.robust], weak.forwards[~weak.robust])
    assert (both.forwards > weak.forwards)[weak.robust].all()
    assert both.robust_accuracy < weak.robust_accuracy


def test_a_rejected_candidates_run_goes_on():
    def model(x):  # with gradients on, it claims to be fooled too early
        return slope(0.51 if torch.is_grad_enabled() else 0.58)(x)

    attack = Scripted([[Run(Plan([Step(0.25)] * 6, losses.margin, Move.CLEAN))]])
    result = robfast.evaluate(model, [[0.5]], [0], 0.1, attack)
    assert result.adversarial.item() == pytest.approx(0.6)
    assert (result.forwards.item(), result.backwards.item()) == (
        toys.CHECKS + PLACES + toys.MASKING_CHECK + 1 + 5 + 4,
        1 + 1 + 5,
    )


def test_a_thin_success_is_improved_on_or_flagged():
    attack = Scripted([[Run(climb([0.5, 0.5]))]])
    thick = robfast.evaluate(slope(0.625 - 1e-6), [[0.5]], [0], 0.25, attack)
    assert (thick.adversarial.item(), thick.thin.item(), thick.robust.item()) == (
        0.75,
        False,
        False,
    )
    thin = robfast.evaluate(slope(0.75 - 1e-6), [[0.5]], [0], 0.25, attack)
    assert (thin.adversarial.item(), thin.thin.item(), thin.robust.item()) == (0.75, True, False)


def test_a_later_run_starts_from_a_shelf_that_a_worse_run_left_alone():
    attack = Scripted(
        [
            [Run(climb([0.25]), shelf=0), Run(climb([0.5]), shelf=1)],
            [Run(climb([0.125]), shelf=1, beat=-0.375)],
            [Run(climb([0.25], Move.SHELF), origin=1)],
        ]
    )
    robfast.evaluate(slope(1), [[0.5]], [0], 0.25, attack)
    points = [[1 + outcome.loss for outcome in group] for group in attack.outcomes]
    assert points == [[0.5625, 0.625], [0.53125], [0.6875]]
    assert attack.outcomes[2][0].logits == [1, 0.6875]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([Run(climb([1], Move.SHELF))], "no earlier run has filled"),
        ([Run(climb([1]), shelf=2)], "beyond the attack's"),
        ([Run(climb([1]))] * 2, "a shelf each"),
        ([Run(climb([1]), target=2)], "not a class"),
        ([], "empty"),
    ],
)
def test_a_bad_run_is_refused(runs, message):
    with pytest.raises(InputError, match=message):
        robfast.evaluate(slope(1), [[0.5]], [0], 0.25, Scripted([runs]))


def test_a_plan_cannot_judge_a_point_outside_the_ball():
    plan = Plan([Step(2, radius=2), Step(1)], losses.margin)
    with pytest.raises(InputError, match="outside the ball"):
        robfast.evaluate(slope(1), [[0.5]], [0], 0.25, Scripted([[Run(plan)]]))


def test_verification_catches_a_kernel_that_leaves_the_ball(monkeypatch):
    monkeypatch.setattr(ball, "float32_below", lambda eps: 2 * eps)
    with pytest.raises(RobfastError, match="left the ball"):
        robfast.evaluate(slope(0.65), [[0.5]], [0], 0.1, "pgd")


@pytest.mark.usefixtures("untuned")
def test_many_shelves_take_fewer_sample_slots_and_change_nothing(monkeypatch):
    size = pool.pool_size(rows=192, shelves=999, samples=5000)
    state = pool.Pool(
        Job(Linf(0.1), (), 0), size, torch.Size([3, 224, 224]), torch.device("meta"), "eager"
    ).state
    assert state.nbytes < 20 * 999 * 4 * 3 * 224 * 224

    model, images, labels = toys.wavy()
    job = toys.RowByRow(model), images, labels, 0.01, robfast.Race(effort="thorough")
    roomy = robfast.evaluate(*job, batch_size=4)
    monkeypatch.setattr(pool, "SHELVES_PER_ROW", 2)
    tight = robfast.evaluate(*job, batch_size=4)
    for field in ("adversarial", "forwards", "margin"):
        assert torch.equal(getattr(tight, field), getattr(roomy, field))


def test_forward_rows_ride_along_and_candidates_are_verified_in_groups(monkeypatch):
    def evaluate():
        calls = []
        model, images, labels = toys.wavy(60)
        result = robfast.evaluate(
            lambda x: calls.append(len(x)) or toys.RowByRow(model)(x),
            *(images, labels, 0.02),
            batch_size=256,
        )
        return result, len(calls)

    grouped, few = evaluate()
    monkeypatch.setattr(loop.Engine, "few_rows", 0)
    apart, many = evaluate()
    assert few < many
    for field in ("adversarial", "forwards", "backwards", "margin"):
        assert torch.equal(getattr(grouped, field), getattr(apart, field))
