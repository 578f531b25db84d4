"""The steps that search for a threshold: against each other, and against sorting in float64."""

import numpy as np
import pytest
import torch

from benchmarks.linear import largest_gains
from robfast._core import Norm
from robfast.kernels import Move, Plane, available_backends, dispatch, new_commands, new_state, step
from robfast.kernels.steps.comparison import compare

norms = pytest.mark.parametrize(("norm", "order"), [(Norm.L2, 2), (Norm.L1, 1)], ids=["L2", "L1"])


@pytest.fixture(params=["cpp", pytest.param("triton", marks=pytest.mark.slow), "eager"])
def backend(request, device):
    if request.param not in available_backends(device):
        pytest.skip(f"{request.param} does not run on {device}")
    return request.param


def rows(count, length):
    rng = np.random.default_rng(length)
    clean = torch.from_numpy(rng.integers(-40, 296, (count, length)).clip(0, 255) / 255).float()
    return clean, torch.from_numpy(rng.standard_normal((count, length), np.float32))


def stepped(backend, device, clean, point, gradient, **fields):
    state = new_state(*clean.shape).zero_()
    state[Plane.CLEAN], state[Plane.POINT] = clean, point
    state = state.to(device)
    step(state, gradient.to(device), new_commands(len(clean), **fields), backend=backend)
    return state[Plane.POINT].cpu().double() - clean


def projection(change, clean, order, eps):
    """Bisects the multiplier of the ball's constraint."""
    room = torch.where(change > 0, 1 - clean.double(), clean.double())
    low, high = torch.zeros(len(clean), 1).double(), torch.full((len(clean), 1), 1e4).double()
    for _ in range(70):
        middle = (low + high) / 2
        sizes = change.abs() / (1 + middle) if order == 2 else (change.abs() - middle).clamp(min=0)
        sizes = sizes.minimum(room)
        is_outside = sizes.norm(order, 1, keepdim=True) > eps
        low, high = middle.where(is_outside, low), high.where(is_outside, middle)
    return sizes * change.sign()


@pytest.mark.parametrize("length", [1, 13, 784, 8209, pytest.param(150528, marks=pytest.mark.slow)])
def test_mixed_commands_agree_with_eager(backend, device, length):
    if backend == "triton" and device.type == "cpu" and length not in (13, 784):
        pytest.skip("too slow in the interpreter")
    assert compare(dispatch.load(backend), device, length, thresholds=True).passed


@pytest.mark.slow
@norms
def test_tritons_search_takes_few_sweeps(monkeypatch, device, norm, order):
    if device.type != "cpu" or "triton" not in available_backends(device):
        pytest.skip("sweeps are counted in the interpreter")
    from robfast.kernels.steps import triton_threshold

    sweeps, sweep = [], triton_threshold.costs_at
    monkeypatch.setattr(triton_threshold, "costs_at", lambda *a: sweeps.append(1) or sweep(*a))
    clean, noise = rows(1, 301)
    fields = {"move": Move.ASCEND, "norm": norm, "eps": 0.5, "size": 2}
    change = stepped("triton", device, clean, clean, noise, **fields)
    assert change.norm(order) == pytest.approx(0.5, rel=1e-4)
    assert 0 < len(sweeps) <= 11


@norms
@pytest.mark.parametrize("eps", [1e-3, 0.5, 6, 1000])
def test_a_point_goes_to_the_nearest_in_the_ball(backend, device, norm, order, eps):
    clean, noise = rows(3, 301)
    point = (clean + 0.3 * noise).clamp(0, 1)
    fields = {"move": Move.ASCEND, "norm": norm, "eps": eps, "size": 0}
    change = stepped(backend, device, clean, point, noise, **fields)
    assert change.norm(order, 1).max() <= eps
    expected = projection(point.double() - clean, clean, order, eps)
    torch.testing.assert_close(change, expected, atol=2e-5, rtol=1e-4)


@norms
def test_a_long_step_reaches_the_best_point_of_ball_and_range(backend, device, norm, order):
    (clean, gradient), eps = rows(3, 301), torch.tensor(3.0).double()
    fields = {"move": Move.ASCEND, "norm": norm, "eps": 3, "size": 1e4}
    change = stepped(backend, device, clean, clean, gradient, **fields)
    assert change.norm(order, 1).max() <= eps
    assert 0 <= (clean + change).min() <= (clean + change).max() <= 1
    room = torch.where(gradient > 0, 1 - clean, clean).double()
    best = largest_gains(gradient.abs().double(), room, norm.name, eps)
    torch.testing.assert_close((change * gradient).sum(1), best, atol=0, rtol=1e-3)


@norms
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, 1e-40, 3e38])
def test_no_gradient_takes_a_point_out_of_the_ball(backend, device, norm, order, value):
    clean, gradient = rows(2, 37)
    gradient[0], gradient[1, :3] = value, value
    fields = {"move": Move.ASCEND, "norm": norm, "eps": 0.5, "size": 1}
    assert stepped(backend, device, clean, clean, gradient, **fields).norm(order, 1).max() <= 0.5
