"""`perturb` beside a plain PGD-10 loop, and what the 8-bit grid costs."""

from statistics import median

import pytest
import torch
from torch.nn.functional import cross_entropy

import robfast
from benchmarks.peers import CASES, RESNETS, seconds
from robfast import bundled


def plain_pgd(model, images, labels, eps):
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    x = (images + eps * (2 * torch.rand_like(images) - 1)).clamp(low, high)
    for _ in range(10):
        (slope,) = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), labels), x)
        x = (x.detach() + eps / 4 * slope.sign()).clamp(low, high)
    return x


@pytest.mark.parametrize("case", ["bundled", "cifar-resnet20"])
def test_beside_a_plain_loop(report, request, device, case):
    if case == "bundled":
        model, images, labels, eps = bundled.model(), *bundled.data(), bundled.EPS
    else:
        model, images, labels, eps = request.getfixturevalue("testbed").load(case)
    job = model.to(device).eval(), images[:128].to(device), labels[:128].to(device), eps
    first, losses, times = seconds(lambda: robfast.perturb(*job)), [], []
    for attack in (robfast.perturb, plain_pgd) * 7:
        times.append(seconds(lambda attack=attack: losses.append(attack(*job))))
        with torch.no_grad():
            losses[-1] = float(cross_entropy(model(losses[-1]), job[2]))
    ratios = {"loss, ours/plain": sum(losses[::2]) / sum(losses[1::2])}
    ratios["time, ours/plain"] = median(a / b for a, b in zip(times[::2], times[1::2], strict=True))
    report(case, **ratios, **{"first call/plain": first / median(times[1::2])})


@pytest.mark.parametrize("case", [*CASES[:4], RESNETS[0]])
def test_successes_on_the_grid(report, testbed, device, case):
    model, *data = testbed.load(case)
    for name, levels in (("any", None), ("8-bit", 256)):
        result = robfast.evaluate(model.to(device), *data, levels=levels)
        report(case, **{name: int((result.clean & ~result.robust).sum())})
