"""ACG's HS step: fused, eager, as a formula, that formula compiled, and a copy of its bytes."""

from statistics import median

import pytest
import torch

from robfast._core import Norm
from robfast.core.timing import timings
from robfast.kernels import available_backends, dispatch
from robfast.kernels.steps.comparison import hs_workload


def formula(g, h, s, x, clean):
    """Less work than the real step: no inward rounding, no statistics, one command for all rows."""
    u = h - g
    beta = (-(g * u).sum(1, keepdim=True) / (s * u).sum(1, keepdim=True)).nan_to_num(0, 0, 0)
    s = g + beta * s
    return s, (x + 2 / 255 * s.sign()).clamp(clean - 8 / 255, clean + 8 / 255).clamp(0, 1)


@pytest.mark.parametrize(("rows", "length"), [(64, 3072), (16, 150528), (256, 150528)])
def test_hs_step(benchmark, report, device, rows, length):
    if rows == 256 and device.type == "cpu":
        pytest.skip("a size for GPUs")
    name = available_backends(device)[0]
    fused, eager = (hs_workload(dispatch.load(n), device, rows, length) for n in (name, "eager"))
    # The step reads five tensors and writes three: as many bytes as a copy of four.
    source, target = torch.rand(2, 5, rows, length, device=device)
    compiled = torch.compile(formula, dynamic=False)
    peers = {
        "eager": eager,
        "formula": lambda: formula(*source),
        "compiled": lambda: compiled(*source),
        "copy": lambda: target[:4].copy_(source[:4]),
    }
    benchmark(timings, fused, device, 0)
    ours = median(timings(fused, device, 50))
    ratios = {
        f"{peer}/fused": median(timings(work, device, 30)) / ours for peer, work in peers.items()
    }
    report(f"{name} {rows}×{length}", **{"fused ms": 1e3 * ours}, **ratios)


@pytest.mark.parametrize(("rows", "length"), [(64, 3072), (16, 150528)])
def test_steps_by_norm(report, device, rows, length):
    """The norms take turns, so that a change in the machine's speed falls on all."""
    backend = dispatch.load(name := available_backends(device)[0])
    works = {norm: hs_workload(backend, device, rows, length, norm) for norm in Norm}
    turns = [{n: median(timings(w, device, 10)) for n, w in works.items()} for _ in range(15)]
    ratios = {n.name: median(t[n] / t[Norm.LINF] for t in turns) for n in (Norm.L2, Norm.L1)}
    report(f"{name} {rows}×{length}", **{f"{norm}/L∞": ratio for norm, ratio in ratios.items()})
