"""A larger radius is never more robust, though the race's steps grow with it."""

from itertools import product

import pytest
import torch
from torch import nn

import robfast
from robfast import tasks
from tests import toys

LENGTH = 48
REACH = 0.02  # of each pixel, to the centre of the pit
LARGE_RADII = {"Linf": 1, "L2": 6, "L1": 30}


class Pit(nn.Module):
    """Class 0 wins everywhere but in a small pit, near the images. Long steps jump over it, and
    far from it the model is flat."""

    def __init__(self):
        super().__init__()
        signs = torch.randint(2, (LENGTH,), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self.register_buffer("centre", 0.5 + REACH * signs)

    def forward(self, x):
        depth = (-(x.flatten(1) - self.centre).square().mean(1) / REACH**2).exp()
        return torch.stack([torch.ones_like(depth), 1.3 * depth, 1.25 * depth], 1)


def grey_images(count=2):
    noise = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(1))
    return 0.5 + 0.004 * (noise - 0.5)


GOALS = {
    "any class": {},
    "target": {"target": 1},
    "top 2": {"top": 2},
    "regression": {"task": tasks.Regression(tolerance=0.55)},
}
# In L1 a regression's trials choose the wrong sign of this error at any radius.
CASES = [case for case in product(GOALS, LARGE_RADII) if case != ("regression", "L1")]


@pytest.mark.parametrize("effort", ["fast", pytest.param("standard", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("goal", "norm"), CASES)
def test_an_example_near_the_image_is_found_in_a_large_ball(goal, norm, effort):
    images = grey_images()
    labels = None if "task" in GOALS[goal] else torch.zeros(len(images), dtype=torch.long)
    options = {"norm": norm, "effort": effort, "tune": "off"} | GOALS[goal]
    assert not robfast.evaluate(Pit(), images, labels, LARGE_RADII[norm], **options).robust.any()


@pytest.mark.slow
def test_a_worst_point_is_no_better_in_a_large_ball():
    small, large = (
        robfast.evaluate(Pit(), grey_images(), None, eps, task="regression", tune="off")
        for eps in (REACH, 1)
    )
    least = 0.98 * small.metrics["mean_error"].attacked
    assert large.metrics["mean_error"].attacked >= least


def test_a_curve_finds_the_pit():
    images = grey_images()
    curve = robfast.curve(Pit(), images, None, task=tasks.Regression(tolerance=0.55), tune="off")
    assert (curve.distances < REACH).all()


def test_a_usual_radius_costs_no_second_race():
    model, images, labels, worst = toys.linear()
    result = robfast.evaluate(model, images, labels, 0.02, effort="fast", tune="off")
    passes = result.backwards[1:][worst[1:] > 0]
    assert passes.median() <= 5


class NoisyPit(Pit):
    def forward(self, x):
        logits = super().forward(x)
        return logits + 0.01 * torch.randn_like(logits)


def test_a_random_model_is_raced_in_smaller_balls_too():
    result = robfast.evaluate(NoisyPit(), grey_images(), [0, 0], 0.3, target=1, effort="fast")
    assert not result.robust.any()
