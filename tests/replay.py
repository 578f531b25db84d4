"""Records the engine's passes on one sample, and holds a reference loop to them step by step.

A sign turns a last-bit difference into a whole step, so the two are not left to drift: after each
comparison the reference goes on from the engine's point, gradient and β.
"""

from collections import defaultdict, deque
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

import robfast
from robfast.engine.pool import Pool
from robfast.kernels import Move, Plane, Stat, dispatch
from tests.reference import philox

SEED = 2**33 + 5
POINT_ERROR = 5e-7  # a few float32 roundings of a pixel


def record(model, image, label, eps, attack, backend, fault=None):
    """The result, and each run's passes in order. `fault` may corrupt each command table."""
    runs, run_in_slot = defaultdict(deque), {}
    kernel, gather = (
        dispatch.load(dispatch.resolve(backend, image.device, image.numel())),
        Pool.images,
    )

    def spy_step(state, gradient, commands, seed):
        if fault:
            fault(commands)
        stats = kernel(state, gradient, commands, seed)
        for command, row in zip(commands, stats.tolist(), strict=True):
            run_in_slot[command["slot"]] = command["run"]
            if command["move"] == Move.ASCEND:
                last = runs[command["run"]][-1]
                last.g, last.beta = gradient[command["row"]].cpu().double().numpy(), row[Stat.BETA]
        return stats

    def spy_gather(pool, slots, rows):
        images = gather(pool, slots, rows)
        for row, x in zip(rows.tolist(), images.flatten(1).cpu().double().numpy(), strict=True):
            plane, slot = divmod(row, pool.state.shape[1])
            if plane in (Plane.POINT, Plane.PROBE):
                entry = SimpleNamespace(x=x, g=None, is_gradient=plane == Plane.POINT)
                runs[run_in_slot[slot]].append(entry)
        return images

    with (
        patch.object(dispatch, "load", lambda _: spy_step),
        patch.object(Pool, "images", spy_gather),
    ):
        result = robfast.evaluate(
            model, image[None], [label], eps, attack, SEED, backend=backend, tune="off"
        )
    return result, runs


class World:
    def __init__(self, model, image, label, eps, runs, broken):
        self.model, self.image, self.y, self.eps = model, image, label, eps
        self.x0 = image.flatten().cpu().double().numpy()
        self.clean_logits = model(image[None])[0].tolist()
        self.runs, self.broken, self.run = runs, broken, -1

    def new_run(self):
        self.run += 1
        return self

    def noise(self, step):
        return philox.noise(SEED, 0, self.run, step, len(self.x0))

    def adopt(self, x, is_gradient, unsure):
        passes = self.runs[self.run]
        if not passes:
            assert self.broken, "the engine ended a run early"  # else a run beside it succeeded
            return SimpleNamespace(x=x, g=None)
        theirs = passes[0]
        assert theirs.is_gradient or not is_gradient, "the engine took no gradient here"
        if theirs.is_gradient == is_gradient:  # else it judges this point by its next gradient pass
            passes.popleft()
        assert np.all((np.abs(theirs.x - x) <= POINT_ERROR) | unsure), "the points differ"
        return theirs

    def tensor(self, x):
        return torch.tensor(x).to(self.image).view_as(self.image)

    def forward(self, x, unsure=False):
        x = self.adopt(x, False, unsure).x
        return SimpleNamespace(z=self.model(self.tensor(x)[None])[0].tolist())

    def gradient(self, x, loss, unsure=False):
        p = self.adopt(x, True, unsure)
        point = self.tensor(p.x).requires_grad_()
        z = self.model(point[None])[0]
        f = loss(z)
        g = torch.autograd.grad(f, point)[0].flatten().cpu().double().numpy()
        if p.g is None:
            p.g = g
        assert np.abs(p.g - g).max() <= 1e-4 * np.abs(g).max() + 1e-6, "the gradients differ"
        p.z, p.f = z.tolist(), f.item()
        return p

    def check_beta(self, p, s, beta, bound):
        """The engine's direction, and the elements whose sign the bound leaves open."""
        assert abs(p.beta - beta) <= bound, "β differs"
        theirs = np.float32(p.g) + np.float32(p.beta) * np.float32(s)
        slack = bound * np.abs(s) + 1e-6 * np.abs(p.g)
        return theirs.astype(np.float64), np.abs(p.g + beta * s) < slack


def replay(model, image, label, eps, attack, reference, backend=None, fault=None):
    """Asserts that engine and reference agree at every step. Returns whether the sample broke."""
    result, runs = record(model, image, label, eps, attack, backend, fault)
    broken = not result.robust.item()
    world = World(model, image, label, eps, runs, broken)
    assert reference(world) == broken, "the verdicts differ"
    assert broken or not any(runs.values()), "the engine made passes that the reference did not"
    return broken
