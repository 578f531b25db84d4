"""The back ends against each other, and against float64 and plain Python."""

import math

import numpy as np
import pytest
import torch

from robfast import InputError, RobfastWarning
from robfast.kernels import (
    Flag,
    Move,
    Plane,
    Rule,
    Stat,
    available_backends,
    dispatch,
    new_commands,
    new_state,
    step,
)
from robfast.kernels.steps.comparison import compare, random_commands, random_state
from tests.reference import beta as plain_beta
from tests.reference import philox as plain_philox


@pytest.fixture(params=["cpp", pytest.param("triton", marks=pytest.mark.slow), "eager"])
def backend(request, device):
    if request.param not in available_backends(device):
        pytest.skip(f"{request.param} does not run on {device}")
    return request.param


def ascend(backend, device, g, h, s, **fields):
    """One step from mid-grey for each row of g, with h and s remembered."""
    g, h, s = (torch.as_tensor(v, dtype=torch.float32, device=device) for v in (g, h, s))
    state = new_state(*g.shape, device=device).fill_(0.5)
    state[Plane.GRADIENT], state[Plane.DIRECTION] = h, s
    fields = {"move": Move.ASCEND, "eps": 0.25, "size": 0.125} | fields
    stats = step(state, g, new_commands(len(g), **fields), backend=backend)
    return state.cpu(), stats.cpu()


@pytest.mark.parametrize(
    "length", [1, 13, 784, 3072, 8209, pytest.param(150528, marks=pytest.mark.slow)]
)
def test_mixed_commands_give_the_bits_of_eager(backend, device, length):
    interpreted = backend == "triton" and device.type == "cpu"
    count = 36 if not interpreted or length < 4000 else 12 if length < 10000 else 3
    assert compare(dispatch.load(backend), device, length, count).passed


@pytest.mark.parametrize("seed", range(3))
def test_zero_nan_and_infinite_gradients(backend, device, seed):
    rng = np.random.default_rng(seed)
    (state, gradient), commands = random_state(30, 37, rng), random_commands(30, 37, rng)
    for rows in (gradient, state[Plane.GRADIENT], state[Plane.DIRECTION]):
        for row in rows:
            row[: rng.choice([0, 3, 37])] = rng.choice([0, math.nan, math.inf, -math.inf])
    theirs = state.to(device, copy=True)
    stats = step(theirs, gradient.to(device), commands, backend=backend)
    expected = step(state, gradient, commands, backend="eager")
    torch.testing.assert_close(theirs.cpu(), state, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(stats.cpu(), expected, equal_nan=True)
    assert state[Plane.POINT].isfinite().all()


def test_nan_stays_put_and_infinity_keeps_its_sign(backend, device):
    g = [[math.nan, math.inf, -math.inf, 0, -1]]
    state, stats = ascend(backend, device, g, [[1] * 5], [[math.inf] * 5], rule=Rule.HS)
    assert state[Plane.POINT, 0].tolist() == [0.5, 0.625, 0.375, 0.5, 0.375]
    assert stats[0, Stat.BETA] == 0


def test_beta_of_the_worked_example(backend, device):
    expected = {"HS": 1 / 3, "FR": 10 / 13, "PR": 1 / 13, "DY": 10 / 3, "HZ": 53 / 9, "DL": 2}
    expected |= {"LS": 1 / 8, "MOMENTUM": 1, "PLAIN": 0}
    g, h, s = ([row] * len(expected) for row in ([1, 3], [3, 2], [2, 1]))
    _, stats = ascend(backend, device, g, h, s, rule=[Rule[name] for name in expected])
    assert stats[:, Stat.BETA].tolist() == pytest.approx(list(expected.values()))
    assert stats[0, Stat.COSINE] == pytest.approx(9 / 130**0.5)
    assert stats[0, Stat.GAIN] == 0.5


@pytest.mark.parametrize("length", [784, 3072, 10007, 150528])
def test_beta_is_within_its_bound_of_float64(backend, device, length):
    slow = backend == "triton" and device.type == "cpu" and length > 20000
    rules = list(plain_beta.RULES)[: 1 if slow else None]
    g, h, s = np.random.default_rng(0).standard_normal((3, len(rules), length), np.float32)
    s += h
    state, stats = ascend(backend, device, g, h, s, rule=[Rule[name.upper()] for name in rules])
    for row, rule in enumerate(rules):
        beta, bound = plain_beta.beta(rule, g[row], h[row], s[row])
        assert abs(stats[row, Stat.BETA].item() - beta) <= bound < 1e-3
        direction = g[row] + beta * s[row]
        sure = np.abs(direction) > bound * np.abs(s[row]) + 1e-6
        expected = 0.5 + 0.125 * np.sign(direction)
        assert np.array_equal(state[Plane.POINT, row].numpy()[sure], expected[sure])


def test_the_reference_philox_gives_the_published_vectors():
    assert plain_philox.philox((0,) * 4, (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = plain_philox.philox((2**32 - 1,) * 4, (2**32 - 1,) * 2)
    assert ones == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


@pytest.mark.parametrize("seed", [0, 1, 2**31, 2**63 - 1])
def test_noise_is_philox_bit_for_bit(backend, device, seed):
    state = new_state(1, 1031, device=device).zero_()
    commands = new_commands(1, move=Move.BALL, eps=1, low=-1, sample=2**31 - 1, run=3, step=20)
    step(state, None, commands, seed=seed, backend=backend)
    expected = plain_philox.noise(seed, 2**31 - 1, 3, 20, 1031)
    assert np.array_equal(state[Plane.POINT, 0].cpu().numpy(), expected)


@pytest.mark.parametrize("eps", [1 / 255, 8 / 255, 0.3, 1e-9])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_clip_is_the_last_float_inside_the_ball(backend, device, eps, sign):
    eps, clean = float(np.float32(eps)), torch.arange(-255, 256) / 255
    state = new_state(1, len(clean), device=device).copy_(clean)
    commands = new_commands(1, move=Move.ASCEND, eps=eps, size=1, low=-2, high=2)
    step(state, torch.full_like(state[0], sign), commands, backend=backend)
    point = state[Plane.POINT, 0].cpu()
    beyond = point.nextafter(torch.tensor(sign * math.inf))
    assert ((point.double() - clean).abs() <= eps).all()
    assert ((beyond.double() - clean).abs() > eps)[point != 0].all()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda g: g.view(6, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        lambda g: g.t().contiguous().t(),
        lambda g: g.repeat_interleave(2, 1)[:, ::2],
        lambda g: g.double().requires_grad_(),
    ],
)
def test_a_gradients_layout_changes_nothing(backend, device, arrange):
    rng = np.random.default_rng(0)
    state, gradient = (t.to(device) for t in random_state(6, 48, rng))
    commands, other = random_commands(6, 48, rng), state.clone()
    step(state, gradient, commands, backend=backend)
    step(other, arrange(gradient), commands, backend=backend)
    assert torch.equal(state, other)


def test_a_command_uses_its_sample_slots_image_and_shelves(backend, device):
    state = new_state(3, 2, shelves=2, device=device).zero_()
    state[Plane.CLEAN, 2], state[Plane.SHELF + 1, 2], state[Plane.POINT, 1] = 0.25, 0.5, 0.75
    moves, flags = [Move.SHELF, Move.CLEAN], [0, Flag.SAVE]
    step(state, None, new_commands(2, seat=2, move=moves, flags=flags, origin=1), backend=backend)
    assert state[Plane.POINT, :, 0].tolist() == [0.5, 0.25, 0]
    assert state[Plane.SHELF, :, 0].tolist() == [0, 0, 0.75]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"slot": [0, 2]}, "no such slot"),
        ({"seat": -1}, "no such slot or seat"),
        ({"slot": 0}, "already has a command"),
        ({"move": 99}, "no such move"),
        ({"shelf": 1}, "no such shelf"),
        ({"move": Move.ASCEND}, "no such gradient row"),
        ({"seat": 0, "flags": Flag.SAVE}, "saved to while it is in use"),
        ({"width": 3}, "whole number of channels"),
        ({"bottom": 2}, "window is outside"),
        ({"eps": math.nan}, "eps and radius"),
    ],
)
def test_a_bad_command_is_refused(backend, device, fields, message):
    with pytest.raises(InputError, match=message):
        step(new_state(2, 4, device=device), None, new_commands(2, **fields), backend=backend)


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("beta_scale", np.negative),
        ("radius", lambda radius: radius * np.float32(1.001)),
        ("flags", lambda flags: flags & ~int(Flag.RESTORE)),
        ("size", lambda _: 1 / 0),
    ],
)
def test_the_first_use_trial_replaces_a_faulty_kernel(monkeypatch, device, field, spoil):
    name = available_backends(device)[0]
    assert dispatch.checked(name, device, 784) == name
    kernel = dispatch.load(name)

    def faulty(state, gradient, commands, seed):
        commands = commands.copy()
        commands[field] = spoil(commands[field])
        return kernel(state, gradient, commands, seed)

    monkeypatch.setattr(dispatch, "load", lambda _: faulty)
    with pytest.warns(RobfastWarning, match="Using eager"):
        assert dispatch.checked(name, device, 784) == "eager"


@pytest.mark.parametrize("name", ["cpp", "eager"])
def test_a_radius_that_float32_rounds_up_is_not_passed(name):
    clean = torch.arange(256.0)[None] / 255
    state = new_state(slots=1, length=256)
    state[Plane.CLEAN] = state[Plane.POINT] = clean
    commands = new_commands(1, move=Move.ASCEND, eps=8 / 255, size=1, low=0.0, high=0.6)
    step(state, torch.ones(1, 256), commands, backend=name)
    change = state[Plane.POINT].double() - clean
    assert 7.99 / 255 < change.max() <= 8 / 255
    assert state[Plane.POINT].double().max() <= 0.6


def test_a_new_state_holds_nothing_of_earlier_memory(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *size, **kind: torch.full(size, torch.nan, **kind))
    assert not new_state(slots=2, length=8).any()
