"""The eager step for a threat with no fused kernel."""

import numpy as np
import pytest
import torch

from robfast import InputError, Threat
from robfast.kernels import Flag, Move, Plane, available_backends, dispatch, new_commands
from robfast.kernels.steps.comparison import random_commands, random_state

SHAPE = (3, 4, 4)


class PlainLinf(Threat):
    def __init__(self):
        super().__init__(0.01)

    def distances(self, points, clean):
        return (points - clean).flatten(1).abs().amax(1)

    def project(self, points, clean, radii):
        assert points.shape == clean.shape == (len(radii), *SHAPE)
        radii = radii[:, None, None, None]
        return points.clamp(clean - radii, clean + radii).clamp(0, 1)

    def ascend(self, points, clean, direction, sizes, radii):
        return self.add_noise(points, clean, direction.sign(), sizes, radii)

    def add_noise(self, points, clean, uniform, sizes, radii):
        return self.project(points + sizes[:, None, None, None] * uniform, clean, radii)


def workload(move):
    rng = np.random.default_rng(0)
    (state, gradient), commands = random_state(60, 48, rng), random_commands(60, 48, rng)
    commands["move"] = move
    if move == Move.SHELF:
        commands["flags"] &= ~Flag.SAVE
    # With one clean image, every stored point is in every command's ball.
    state[Plane.CLEAN] = state[Plane.CLEAN, 0].clone()
    changes = torch.from_numpy(rng.uniform(-0.007, 0.007, state[Plane.POINT :].shape))
    state[Plane.POINT :] = (state[Plane.CLEAN] + changes).clamp(0, 1)
    state[Plane.GRADIENT : Plane.SHELF] = torch.from_numpy(rng.integers(-3, 4, (4, 60, 48)))
    return state, gradient, commands


def assert_equals_linf(move, linf_move):
    ours, gradient, commands = workload(move)
    theirs, linf_commands = ours.clone(), commands.copy()
    linf_commands["move"] = linf_move
    stats = dispatch.for_threat(PlainLinf(), SHAPE)(ours, gradient, commands, 7)
    expected = dispatch.load("eager")(theirs, gradient, linf_commands, 7)
    # The built-in step rounds the ball's ends inward, by one float.
    torch.testing.assert_close(ours, theirs, atol=3e-7, rtol=0)
    torch.testing.assert_close(stats, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "move", [Move.ASCEND, Move.STAY, Move.SQUARE, Move.CLEAN, Move.BALL, Move.SHELF]
)
def test_linf_in_plain_torch_equals_the_built_in_step(move):
    assert_equals_linf(move, move)


@pytest.mark.parametrize("move", [Move.CENTRE, Move.BOX, Move.SURFACE, Move.STRIPES])
def test_other_starts_are_the_clean_image_or_noise(move):
    assert_equals_linf(move, Move.CLEAN if move == Move.CENTRE else Move.BALL)


@pytest.mark.parametrize("move", [Move.LINEARISE, Move.BOUNDARY, Move.SHRINK])
def test_fab_is_refused(move):
    with pytest.raises(InputError, match="FAB needs the norm"):
        dispatch.for_threat(PlainLinf(), SHAPE)(*workload(move), 0)


@pytest.mark.parametrize("backend", available_backends())
def test_a_back_end_refuses_an_unknown_norm(backend):
    state, gradient, _ = workload(Move.ASCEND)
    with pytest.raises(ValueError, match="no such norm"):
        dispatch.load(backend)(state, gradient, new_commands(1, move=Move.ASCEND, norm=3), 0)
