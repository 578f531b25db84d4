"""A gradient pass under each tuning, beside the model as given."""

import pytest

import robfast
from benchmarks import networks


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_gradient_pass(benchmark, report, request, device, name):
    size = networks.NETWORKS[name][2] * (1 if device.type == "cpu" else 16)
    options = {
        "batch_sizes": [size],
        "repeats": 3,
        "compiled": request.config.getoption("--compile"),
    }
    model, images = networks.load(name, size, device)
    off, *tuned = benchmark.pedantic(robfast.profile, (model, images), options).costs
    report(f"{name}, batch {size}", **{"off ms": off.gradient * 1e3})
    report(f"{name}, batch {size}", **{f"off/{c.tuning}": off.gradient / c.gradient for c in tuned})
    if device.type == "cuda":
        peer = networks.tf32_gradient_seconds(model, images) / size
        report(f"{name}, batch {size}", **{"TF32/best": peer / min(c.gradient for c in tuned)})
