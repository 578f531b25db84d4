"""Trial workloads for a back end: one to compare it with eager PyTorch, and one to time it."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast._core import Flag, Measure, Move, Norm, Plane, Rule, Stat
from robfast.kernels.steps import eager_step
from robfast.kernels.table import Commands, column, new_commands, new_state

Backend = Callable[[Tensor, Tensor, Commands, int], Tensor]
COMMANDS = 36  # enough for every move and rule


class Mismatch(NamedTuple):
    state: float  # the largest difference in any plane
    stats: float  # the largest difference in β, gain or cosine, relative to 1 + its size
    allowed: float = 0  # in the state: searches for a threshold end at slightly different places

    @property
    def passed(self) -> bool:
        return self.state <= self.allowed and self.stats <= 1e-4


def random_commands(
    count: int, length: int, rng: np.random.Generator, shelves: int = 2
) -> Commands:
    """In L∞. Two in three ascend. Moves and rules take turns, so that 30 commands have them all."""
    turn, kinds = np.arange(count), int(Move.LINEARISE)
    eps = rng.choice([2 / 255, 8 / 255, 0.3], count)
    moves = np.where(turn % 3 == 2, rng.permutation(kinds)[turn // 3 % kinds], Move.ASCEND)
    flags = rng.integers(0, 1 << len(Flag), count)
    reads_shelf = (moves == Move.SHELF) | (flags & Flag.RESTORE != 0)
    width = math.gcd(length, 28) if length % 2 == 0 else length
    height = math.gcd(length // width, 8)
    (top, bottom), (left, right) = (
        np.sort(rng.integers(0, n + 1, (2, count)), 0) for n in (height, width)
    )
    return new_commands(
        count,
        height=height,
        width=width,
        top=top,
        bottom=bottom,
        left=left,
        right=right,
        slot=rng.permutation(count),
        seat=rng.permutation(count),
        seats=count + count // 2,  # so that a shelf ends within a plane
        row=rng.permutation(count),
        move=moves,
        rule=(turn - turn // 3 + rng.integers(len(Rule))) % len(Rule),
        flags=np.where(reads_shelf, flags & ~Flag.SAVE, flags),
        shelf=rng.integers(0, shelves, count),
        origin=rng.integers(0, shelves, count),
        sample=rng.integers(0, 2**31, count),
        run=rng.integers(0, 100, count),
        step=rng.integers(0, 100, count),
        eps=eps,
        size=eps * rng.uniform(0, 2, count),
        radius=eps * rng.choice([1, 1.5, 0.5], count),
        beta_scale=rng.choice([1, -1, 0.5], count),
        beta_floor=rng.choice([-np.inf, -np.inf, 0], count),
        inertia=rng.choice([0, 0.25], count),
        shrink=eps * rng.choice([0, 0.5], count),
        noise=eps * rng.choice([0, 0, 0.5, 2], count),
    )


def threshold_commands(count: int, length: int, rng: np.random.Generator) -> Commands:
    """Moves in L2 and L1, and FAB's in all norms. 36 commands have them all."""
    kinds = [(move, norm) for move in Move for norm in Norm if norm or move >= Move.LINEARISE]
    kinds += [(Move.ASCEND, Norm.L1)] * 5 + [(Move.ASCEND, Norm.L2)] * 2
    commands = random_commands(count, length, rng)
    commands["move"], commands["norm"] = np.resize(rng.permutation(kinds), (count, 2)).T
    commands["flags"][commands["move"] == Move.SHELF] &= ~Flag.SAVE
    for name in ("eps", "size", "radius", "shrink", "noise"):
        commands[name] *= length**0.25
    is_fab = commands["move"] >= Move.LINEARISE
    commands["size"][is_fab], commands["loss"] = 1.05, rng.uniform(-0.1, 0.05, count) * length**0.75
    commands["support"] = rng.choice([0, 1 + length // 20], count)
    commands["emptied_top"] = rng.integers(0, commands["height"])
    commands["emptied_left"] = rng.integers(0, commands["width"])
    return commands


def random_state(count: int, length: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A state and a gradient. Gradients are small whole numbers, so their sums are exact in any
    order, and every back end must give the same bits."""

    def whole(*shape: int) -> Tensor:
        return torch.from_numpy(rng.integers(-3, 4, shape)).float()

    state = new_state(count, length, shelves=3)
    clean = torch.from_numpy(rng.integers(0, 256, (count, length))).float() / 255
    state[:] = (clean + whole(*state.shape) / 400).clamp(0, 1)
    state[Plane.CLEAN] = clean
    for plane in (Plane.GRADIENT, Plane.DIRECTION, Plane.BEST_GRADIENT, Plane.BEST_DIRECTION):
        state[plane] = whole(count, length)
    return state, whole(count, length)


def compare(
    backend: Backend,
    device: torch.device,
    length: int,
    count: int = COMMANDS,
    thresholds: bool = False,
    at_once: int | None = None,
) -> Mismatch:
    """The back end on the device against eager on the CPU, on so many commands `at_once`."""
    rng, at_once = np.random.default_rng(length), min(at_once or count, count)
    start = random_state(at_once, length, rng)
    commands = (threshold_commands if thresholds else random_commands)(count, length, rng)
    found = []
    for first in range(0, count, at_once):
        part = commands[first : first + at_once]
        for name in ("slot", "seat", "row"):
            part[name] = part[name].argsort().argsort()
        part["seats"] = at_once + at_once // 2
        found.append(differences(backend, device, *start, part))
    in_state, in_stats = map(max, zip(*found, strict=True))
    return Mismatch(in_state, in_stats, allowed=1e-4 * thresholds)


def differences(
    backend: Backend, device: torch.device, start: Tensor, gradient: Tensor, commands: Commands
) -> tuple[float, float]:
    state, length = start.clone(), start.shape[2]
    seed, theirs = 2**40 + 7, state.to(device, copy=True)
    stats = backend(theirs, gradient.to(device), commands, seed).cpu()
    expected = eager_step.step(state, gradient, commands, seed)
    size = 1 + expected.abs()
    size[:, [Stat.GAIN, column(Measure.SLOPE)]] += length**0.5  # sums of terms of either sign
    size[:, column(Measure.SUPPORT)] = 100 * length + 2e4  # pixels at the threshold may tie
    errors = (theirs.cpu() - state).abs(), (stats - expected).abs() / size
    in_state, in_stats = (error.nan_to_num(torch.inf).max().item() for error in errors)
    return in_state, in_stats


def hs_workload(
    backend: Backend,
    device: torch.device,
    rows: int,
    length: int,
    norm: Norm = Norm.LINF,
    **fields: float,
) -> Callable[[], object]:
    """ACG's usual step, for timing. Two gradients take turns, or β would be 0/0 from the second."""
    generator = torch.Generator().manual_seed(0)
    state = new_state(rows, length).uniform_(generator=generator).to(device)
    gradients = cycle(torch.randn(2, rows, length, generator=generator).to(device))
    eps, size = {Norm.LINF: (8 / 255, 2 / 255), Norm.L2: (0.5, 0.125), Norm.L1: (12, 0.25)}[norm]
    usual: dict[str, float] = {"move": Move.ASCEND, "rule": Rule.HS, "flags": Flag.REMEMBER}
    commands = new_commands(rows, norm=norm, eps=eps, size=size, **usual | fields)
    return lambda: backend(state, next(gradients), commands, 0)
