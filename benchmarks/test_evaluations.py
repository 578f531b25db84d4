"""Whole evaluations: beside the peers, a bare loop of their passes, and ten times the samples."""

import runpy
from functools import partial
from statistics import mean

import pytest
import torch

import robfast
from benchmarks import networks
from benchmarks.bare import first_call
from benchmarks.peers import CASES, authors_cr, autoattack
from robfast.tuning.options import reduced_precisions


def load_case(folder, case, copies=1):
    model, images, labels, eps = runpy.run_path(folder / "testbed.py")["load"](case)
    return model, images.repeat(copies, 1, 1, 1), labels.repeat(copies), eps


def load_network(name, n, eps):
    """Labelled by the model itself. A random network is fragile, so about half survive a tiny ε."""
    model, images = networks.load(name, n, "cpu")
    with torch.no_grad():
        return model, images, torch.cat([model(part).argmax(1) for part in images.split(16)]), eps


@pytest.mark.parametrize("case", CASES)
def test_beside_peers(benchmark, report, request, testbed, device, case):
    load = partial(load_case, request.config.getoption("--testbed"), case)
    race = benchmark.pedantic(first_call, [load], {"device": device})
    cr = first_call(load, device=device, attack="cr")
    report(case, robust=race["robust"], tuning=race["tuning"])
    for name, ours in (("race", race), ("cr", cr)):
        report(
            case, **{f"{name} s": ours["seconds"], f"{name}/bare": ours["seconds"] / ours["bare"]}
        )
    model, *data = testbed.load(case)
    if folder := request.config.getoption("--cr-code"):
        theirs = authors_cr(folder, model.to(device), *data)
        report(
            case, **{"authors/race": theirs / race["seconds"], "authors/cr": theirs / cr["seconds"]}
        )
    if batches := request.config.getoption("--autoattack-batches"):
        theirs = autoattack(model.to(device), *data, batches)
        report(case, **{"AutoAttack/race": theirs / race["seconds"]})


@pytest.mark.parametrize("case", CASES)
def test_strength_by_precision(report, testbed, device, case):
    model, *data = testbed.load(case)
    for tune in ("off", *map(str, reduced_precisions(device))):
        results = [robfast.evaluate(model.to(device), *data, seed=s, tune=tune) for s in range(6)]
        report(case, **{results[0].tuning: float(mean(int(r.robust.sum()) for r in results))})


def test_ten_times_the_samples(report, request, testbed, device):
    for copies in (1, 10):
        load = partial(load_case, request.config.getoption("--testbed"), "cifar-cnn-adv", copies)
        figures = first_call(load, with_bare=False, device=device)
        report(
            f"{figures['n']} images", **{name: figures[name] for name in ("seconds", "working MB")}
        )


def test_resnet_18(report, request, device):
    n = request.config.getoption("--resnet-images")
    load = partial(load_network, "ResNet-18", n, 0.25 / 255)
    for tune in ("auto", "off"):
        ours = first_call(load, with_bare=tune == "auto", device=device, tune=tune)
        report(tune, **{name: ours[name] for name in ("n", "robust", "tuning", "seconds")})
        if "bare" in ours:
            report(tune, **{"over bare": ours["seconds"] / ours["bare"]})


def test_wrn_28_10_on_a_gpu(report, device):
    if device.type != "cuda":
        pytest.skip("hours on a CPU")
    model, images, labels, eps = load_network("WRN-28-10", 250, 0.25 / 255)
    evaluator = robfast.Evaluator(images, labels, eps)
    first = evaluator(model.to(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        again = evaluator(model)
    busy = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    report(first.tuning, seconds=first.seconds, busy=busy / again.seconds)
    report(
        first.tuning,
        **{"AutoAttack/race": autoattack(model, images, labels, eps, 1) / first.seconds},
    )
