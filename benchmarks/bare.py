"""An evaluation in a process of its own, and the floor under its time: its model passes alone."""

import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import robfast
from benchmarks.peers import seconds


def bare_loop(model, batch, forwards, backwards):
    """In full batches, which no attack can keep up to its last sample."""
    for done in range(0, backwards, len(batch)):
        x = batch[: backwards - done].detach().requires_grad_()
        torch.autograd.grad(model(x)[:, 0].sum(), x)
    with torch.no_grad():
        for done in range(0, forwards - backwards, len(batch)):
            model(batch[: forwards - backwards - done])


def peak_bytes():
    """Linux only. Unlike getrusage's figure, it is not inherited, and can be reset."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(load, settings, with_bare):
    model, images, labels, eps = load()
    model.to(settings["device"])
    Path("/proc/self/clear_refs").write_text("5")
    peak_before = peak_bytes()
    evaluator = robfast.Evaluator(images, labels, eps, **settings)
    result = evaluator(model)
    figures = result.summary() | {"robust": int(result.robust.sum())}
    found = int((result.clean & ~result.robust).sum()) * images[0].nbytes
    grown = peak_bytes() - peak_before
    figures["working MB"] = (grown - found) / 1e6
    if with_bare:
        batch = images[torch.arange(figures["batch_size"]) % len(images)].to(settings["device"])
        passes = int(result.forwards.sum()), int(result.backwards.sum())
        for name, form in (("bare", evaluator._tuner.copy or model), ("bare as given", model)):
            figures[name] = seconds(partial(bare_loop, form, batch, *passes))
    return figures


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def first_call(load, with_bare=True, **settings):
    """The figures of a process's first evaluation, with its tuning and cold caches."""
    return in_new_process(measure, load, settings, with_bare)
