"""The attacks as plain loops over one sample, in float64. They import nothing of robfast.

`w` is the world of tests/replay.py: it has the sample, evaluates the model and supplies the noise.
Each function returns whether it broke the sample.
"""

import math

import numpy as np
import torch

from tests.reference.beta import beta


def margin(z, y, t=None):
    rival = z[t] if t is not None else max(z[c] for c in range(len(z)) if c != y)
    return z[y] - rival


def loss(name, y, t=None):
    def f(z):
        if name == "ce":
            return -torch.log_softmax(z, 0)[y]
        top = z.sort(descending=True).values
        if name == "dlr":
            return -margin(z, y) / (top[0] - top[2] + 1e-12)
        if name == "dlr-t":
            return -margin(z, y, t) / (top[0] - (top[2] + top[3]) / 2 + 1e-12)
        return -margin(z, y, t)

    return f


def wrong_classes(z, y):
    return [c for c in np.argsort(-np.asarray(z), kind="stable").tolist() if c != y]


def project(w, x, radius):
    return np.clip(np.clip(x, w.x0 - radius, w.x0 + radius), 0, 1)


def checkpoints(n):
    gap = max(math.floor(0.22 * n), 1)
    points = [gap]
    while points[-1] < n:
        gap = max(gap - max(math.floor(0.03 * n), 1), max(math.floor(0.06 * n), 1))
        points.append(points[-1] + gap)
    return points


class Halving:
    def __init__(self, n, f):
        self.points, self.history = checkpoints(n), [f]
        self.last, self.best_then, self.halved = 0, f, True

    def after_step(self, f):
        self.history.append(f)
        done = len(self.history) - 1
        if done not in self.points:
            return False
        rises = sum(self.history[k + 1] > self.history[k] for k in range(self.last, done))
        stalled = not self.halved and max(self.history) == self.best_then
        self.halved = rises <= 0.75 * (done - self.last) or stalled
        self.last, self.best_then = done, max(self.history)
        return self.halved


def pgd_run(w, f, sizes):
    """Whether it succeeded, its lowest margin, and its last logits."""
    x, lowest = np.clip(w.x0 + w.eps * w.noise(0), 0, 1), math.inf
    for size in [*sizes, None]:
        p = w.gradient(x, f) if size else w.forward(x)
        lowest = min(lowest, margin(p.z, w.y))
        if lowest < 0 or size is None:
            return lowest < 0, lowest, p.z
        x = project(w, p.x + size * np.sign(p.g), w.eps)


def pgd(w, steps, runs, name, relative_step):
    sizes = [relative_step * w.eps] * steps
    return any(pgd_run(w.new_run(), loss(name, w.y), sizes)[0] for _ in range(runs))


def apgd_run(w, f, n):
    t = w.noise(0)
    p = best = w.gradient(np.clip(w.x0 + w.eps * t / np.abs(t).max(), 0, 1), f)
    eta, x_prev, halving = 2 * w.eps, p.x, Halving(n, p.f)
    for i in range(n):
        if margin(p.z, w.y) < 0:
            return True
        a = 0.75 if i else 1
        v = project(w, p.x + eta * np.sign(p.g), w.eps)
        x, x_prev = project(w, p.x + a * (v - p.x) + (1 - a) * (p.x - x_prev), w.eps), p.x
        p = w.gradient(x, f) if i < n - 1 else w.forward(x)
        if margin(p.z, w.y) < 0 or i == n - 1:
            return margin(p.z, w.y) < 0
        best = p if p.f > best.f else best
        if halving.after_step(p.f):
            eta, p = eta / 2, best


def apgd(w, steps, name):
    targets = wrong_classes(w.clean_logits, w.y)[:9] if name == "dlr-t" else [None]
    return any(apgd_run(w.new_run(), loss(name, w.y, t), steps) for t in targets)


def acg_run(w, f, n, first, rule, released_sign, clamp):
    low, high = np.maximum(w.x0 - w.eps, 0), np.minimum(w.x0 + w.eps, 1)
    p = w.gradient(low + (high - low) * (0.5 if first else (w.noise(0) + 1) / 2), f)
    if margin(p.z, w.y) < 0:
        return True
    h = s = None
    snapshot, eta, halving = (p, h, s), 2 * w.eps, Halving(n, p.f)
    for i in range(n):
        direction, kept, unsure = p.g, p.g, False
        if s is not None:
            b, bound = beta(rule, p.g, h, s)
            b = -b if released_sign and rule in ("hs", "dy") else b
            b = max(b, 0) if clamp else b
            direction = p.g + b * s
            kept, unsure = w.check_beta(p, s, b, bound)
        x, h, s = project(w, p.x + eta * np.sign(direction), w.eps), p.g, kept
        p = w.gradient(x, f, unsure) if i < n - 1 else w.forward(x, unsure)
        if margin(p.z, w.y) < 0 or i == n - 1:
            return margin(p.z, w.y) < 0
        if p.f > snapshot[0].f:
            snapshot = (p, h, s)
        if halving.after_step(p.f):
            eta, (p, h, s) = eta / 2, snapshot


def acg(w, steps, runs, name="margin", rule="hs", released_sign=False, clamp=False):
    f = loss(name, w.y)
    return any(
        acg_run(w.new_run(), f, steps, r == 0, rule, released_sign, clamp) for r in range(runs)
    )


def cr_released_run(w, t, steps, period, relax, _first_round):
    """The lowest judged margin."""
    q, scale, lowest = period // 3, 1.0, math.inf
    x = np.clip(w.x0 + w.eps * w.noise(0), 0, 1)
    for i in range(steps):
        phase = i % period
        if phase == 0:
            scale = max(scale / 2, 0.05)
        alpha = w.eps * scale
        if phase == 2 * q and relax:
            x = np.clip(project(w, x, w.eps - alpha) + alpha * w.noise(i), 0, 1)
        p = w.gradient(x, loss("margin", w.y, t))
        if phase > q:
            lowest = min(lowest, -p.f)
            if lowest < 0 or (phase == 2 * q - 1 and -p.f > scale):
                break
        x = project(w, p.x + alpha * np.sign(p.g), w.eps + alpha * (relax and phase < q))
        if phase <= q:
            lowest = min(lowest, margin(w.forward(project(w, x, w.eps)).z, w.y))
            if lowest < 0:
                break
    return lowest


def cr_paper_run(w, t, steps, period, relax, first_round):
    q, alpha, lowest = period // 3, w.eps, math.inf
    x = w.x0 if first_round else np.clip(w.x0 + w.eps * w.noise(0), 0, 1)
    for i in range(steps):
        phase = i % period
        if phase == 0:
            alpha /= 2
        radius = w.eps + relax * (alpha if phase < q else -alpha if phase == 2 * q else 0)
        p = w.gradient(x, loss("margin", w.y, t))
        x = project(w, p.x + alpha * np.sign(p.g), radius)
        lowest = min(lowest, margin(w.forward(project(w, x, w.eps)).z, w.y))
        if lowest < 0:
            break
    return lowest


def cr(w, steps, period, rounds, form, relax):
    sizes = [w.eps / (4 if i == period // 6 else 2) for i in range(period // 3)]
    broken, closest, z = pgd_run(w.new_run(), loss("ce", w.y), sizes)
    if broken:
        return True
    targets = wrong_classes(z, w.y)[: math.ceil(math.log(len(z)))]
    run = cr_released_run if form == "released" else cr_paper_run
    for r in range(rounds):
        margins = {}
        for t in targets:
            margins[t] = run(w.new_run(), t, steps, period, relax, r == 0)
            if margins[t] < 0:
                return True
        closest = min([closest, *margins.values()])
        targets = [t for t in targets if (margins[t] if form == "released" else closest) < 0.05]
    return False
