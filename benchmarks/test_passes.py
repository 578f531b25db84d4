"""A gradient pass under each tuning, beside the model as given."""

from functools import partial
from statistics import median

import pytest
import torch

from benchmarks import networks
from benchmarks.peers import seconds
from robfast.profiling import usual_tunings
from robfast.tuning.lowering import NotFusible
from robfast.tuning.search_copy import new_copy

ROUNDS = 7


def gradient(model, images):
    x = images.clone().requires_grad_()
    torch.autograd.grad(model(x)[:, 0].sum(), x)


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_gradient_pass(report, request, device, name):
    """The two take turns, since a shared machine's speed drifts. The model as given has torch's
    own flags, and so TF32 convolutions on a GPU."""
    size = networks.NETWORKS[name][2] * (1 if device.type == "cpu" else 16)
    model, images = networks.load(name, size, device)
    theirs = []
    for tuning in usual_tunings(device, request.config.getoption("--compile"))[1:]:
        try:
            copy = new_copy(model, images, tuning)
        except NotFusible:
            continue
        works = [partial(gradient, form, images) for form in (model, copy)]
        pairs = [tuple(map(seconds, works)) for _ in range(1 + ROUNDS)][1:]
        theirs += [pair[0] for pair in pairs]
        report(f"{name}, batch {size}", **{f"off/{tuning}": median(a / b for a, b in pairs)})
    report(f"{name}, batch {size}", **{"off ms": 1e3 * median(theirs) / size})


def test_where_a_transformers_pass_goes(report):
    model, images = networks.load("ViT-S", 4, "cpu")
    gradient(model, images)
    with torch.autograd.profiler.profile() as profiler:
        gradient(model, images)
    times = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    for kind, word in (("matrix products", "mm"), ("attention", "attention"), ("GELU", "gelu")):
        share = sum(t for key, t in times.items() if word in key) / sum(times.values())
        report("ViT-S as given", **{f"{kind}, %": 100 * share})
