"""Whole evaluations: beside the peers, a bare loop of their passes, and ten times the samples."""

import runpy
from functools import partial
from statistics import mean, median

import pytest
import torch

import robfast
from benchmarks import linear, networks
from benchmarks.bare import first_call, in_new_process
from benchmarks.peers import CASES, authors_cr, autoattack
from benchmarks.stages import shares
from robfast.tuning.options import reduced_precisions


def load_case(folder, case, copies=1):
    model, images, labels, eps = runpy.run_path(folder / "testbed.py")["load"](case)
    return model, images.repeat(copies, 1, 1, 1), labels.repeat(copies), eps


def load_network(name, n, eps):
    """Labelled by the model itself. A random network is fragile, so about half survive a tiny ε."""
    model, images = networks.load(name, n, "cpu")
    with torch.no_grad():
        return model, images, torch.cat([model(part).argmax(1) for part in images.split(16)]), eps


def beside_peers(report, request, testbed, device, case, rounds):
    """Ours before and after each of theirs, since a shared machine's speed drifts."""
    load = partial(load_case, request.config.getoption("--testbed"), case)
    (model, *data), races = testbed.load(case), [first_call(load, device=device)]

    def over_race(theirs):
        races.append(first_call(load, device=device))
        return theirs / mean(race["seconds"] for race in races[-2:])

    ratios = {}
    if folder := request.config.getoption("--cr-code"):
        each = [over_race(authors_cr(folder, model.to(device), *data)) for _ in range(rounds)]
        ratios["authors' CR/race"] = median(each)
    if (batches := request.config.getoption("--autoattack-batches")) and case in CASES:
        ratios["AutoAttack/race"] = over_race(autoattack(model.to(device), *data, batches))
    for name in ("bare", "bare as given"):
        ratios[f"race/{name}"] = median(race["seconds"] / race[name] for race in races)
    seconds = median(race["seconds"] for race in races)
    report(case, robust=races[0]["robust"], tuning=races[0]["tuning"], seconds=seconds, **ratios)


@pytest.mark.parametrize("case", CASES)
def test_beside_peers(report, request, testbed, device, case):
    beside_peers(report, request, testbed, device, case, rounds=2)


def test_resnet_20_beside_cr(report, request, testbed, device):
    beside_peers(report, request, testbed, device, "cifar-resnet20", rounds=1)


@pytest.mark.parametrize("case", [*CASES, "cifar-resnet20"])
def test_where_the_time_goes(report, request, testbed, case):
    report(
        case,
        **in_new_process(shares, partial(load_case, request.config.getoption("--testbed"), case)),
    )


def test_host_work_at_1000_classes(report):
    found = in_new_process(shares, partial(linear.load, "linear-1000"))
    milliseconds = 10 * found["seconds"] * found["attacks' Python, %"] / found["images"]
    report("linear-1000", **{"attacks' Python, ms per image": milliseconds})


@pytest.mark.parametrize("case", CASES)
def test_strength_by_precision(report, testbed, device, case):
    model, *data = testbed.load(case)
    for tune in ("float32", *map(str, reduced_precisions(device))):
        results = [robfast.evaluate(model.to(device), *data, seed=s, tune=tune) for s in range(3)]
        report(case, **{tune: float(mean(int(r.robust.sum()) for r in results))})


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
