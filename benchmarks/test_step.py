"""ACG's HS step on each back end, beside eager PyTorch."""

from statistics import median

import pytest

from robfast.kernels import available_backends, dispatch
from robfast.kernels.comparison import hs_workload
from robfast.timing import timings


@pytest.mark.parametrize(("rows", "length"), [(64, 3072), (16, 150528)])
def test_hs_step(benchmark, report, device, rows, length):
    name = available_backends(device)[0]
    fused, eager = (hs_workload(dispatch.load(n), device, rows, length) for n in (name, "eager"))
    benchmark(timings, fused, device, 0)
    fused_ms, eager_ms = (1e3 * median(timings(work, device, 30)) for work in (fused, eager))
    figures = {"fused ms": fused_ms, "eager ms": eager_ms, "eager/fused": eager_ms / fused_ms}
    report(f"{name} {rows}×{length}", **figures)
    assert eager_ms / fused_ms >= 4
