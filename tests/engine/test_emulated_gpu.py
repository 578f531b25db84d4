"""What a GPU would meet, as far as a CPU can stand in for one."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch

import robfast
from robfast import bundled
from robfast.core.record import Passes
from robfast.engine import loop
from robfast.model import opening
from robfast.model.batching import BatchSize
from robfast.model.precision import Tf32
from robfast.search.smoothing import PLAIN
from robfast.tuning import cuda_graphs

CUDA = torch.device("cuda", 0)


def small_job():
    return bundled.model(), *(part[:20] for part in bundled.data()), bundled.EPS


def test_graphs_end_with_their_call(monkeypatch):
    class Graph:
        def __init__(self, model, *_):
            self.model = model
            graphs.append(weakref.ref(self))

        def __call__(self, *inputs):
            return self.model(*inputs)

    graphs = []
    monkeypatch.setattr(cuda_graphs, "Captured", Graph)
    gc.disable()
    try:
        result = robfast.evaluate(*small_job(), tune="graphs", batch_size=16)
        assert result.tuning == "frozen+graphs"
        assert {graph() for graph in graphs} == {None}
    finally:
        gc.enable()


def test_the_batch_counts_cached_memory_reduced_precision_and_the_job(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 71 * 2**30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2**30)
    sizes, resnet_50 = [], (3 * 224 * 224, 129 * 10**6)
    for samples, has_overflowed in ((5000, False), (5000, True), (20, False)):
        (batch := BatchSize(13, is_provisional=True)).fit(*resnet_50, samples, CUDA)
        first = batch.rows
        if has_overflowed:
            batch.fitting(lambda rows, first=first: rows < first or torch.empty(2**60))
        batch.widen(CUDA)
        sizes.append((first, batch.rows))
    assert sizes == [(128, 256), (128, 64), (32, 32)]


@pytest.mark.parametrize("allowed", [Tf32(True, False), Tf32(True, True), Tf32()])
def test_the_search_has_the_callers_tf32_and_verdicts_have_none(monkeypatch, allowed):
    def flags():
        return Tf32(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)

    def watching(name):
        original = getattr(loop.Engine, name)
        return lambda *given: seen[name].add(flags()) or original(*given)

    def function(x):
        benchmarks.add(torch.backends.cudnn.benchmark)
        if x.requires_grad:
            x.register_hook(lambda _: seen["backward"].add(flags()))
        return model(x)

    seen = {name: set() for name in ("launch_search", "launch_verification", "backward")}
    (model, *data), before, benchmarks = small_job(), flags(), set()
    for name in list(seen)[:2]:
        monkeypatch.setattr(loop.Engine, name, watching(name))
    monkeypatch.setattr(opening, "callers_tf32", lambda _: allowed)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    robfast.evaluate(function, *data, tune="off")
    assert seen["launch_search"] == {allowed}
    assert allowed in seen["backward"]
    assert (seen["launch_verification"], benchmarks) == ({Tf32()}, {False})
    assert (flags(), torch.backends.cudnn.benchmark) == (before, True)


def test_tf32_is_left_out_where_its_rounding_would_hide_eps(monkeypatch):
    model, images, labels, _ = small_job()

    def rounding(x):
        return model(x.half().float() if torch.backends.cudnn.allow_tf32 else x)

    monkeypatch.setattr(opening, "callers_tf32", lambda _: Tf32(True))
    for eps, is_used in ((0.1, True), (1e-6, False)):
        (evaluator := robfast.Evaluator(images, labels, eps))(rounding)
        assert (any(evaluator._tuner.tf32), evaluator._tuner.exact_below > 0) == (is_used, is_used)


@pytest.mark.slow
def test_a_size_that_cannot_be_captured_runs_without_a_graph(monkeypatch, capsys):
    def capture(model, images, *_):
        sizes.append(len(images))
        if len(images) > 8:
            raise torch.OutOfMemoryError
        return model

    sizes = []
    monkeypatch.setattr(cuda_graphs, "Captured", capture)
    result = robfast.evaluate(*small_job(), tune="graphs", batch_size=16)
    assert (result.tuning, result.summary()["batch_size"]) == ("frozen+graphs", 16)
    assert sizes == [8, 16]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_small_batch_that_fails_halves_the_size_once_and_frees_graphs(monkeypatch, message):
    def work(rows):
        if rows > 2:
            raise RuntimeError(message)
        return rows

    monkeypatch.setattr(cuda_graphs, "Captured", lambda model, *_: model)
    images = torch.zeros(256, 1)
    graphs, batch = cuda_graphs.Graphs(torch.sin, images, PLAIN, Passes()), BatchSize(256)
    batch.holders.add(graphs)
    assert (batch.fitting(work, 4), batch.rows) == (2, 128)
    assert (graphs.captured, graphs.largest) == ({}, 128)


def test_a_failed_capture_puts_the_stream_back(monkeypatch):
    @contextmanager
    def stream(own):
        try:
            yield
        finally:
            current[0] = own

    def graph(_graph, _pool, side, **_):
        current[0] = side
        return nullcontext()

    current = ["own"]
    stand_ins = {"stream": stream, "current_stream": lambda: current[0], "graph": graph}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with pytest.raises(ZeroDivisionError), cuda_graphs.Shared("side").capturing(None):
        _ = 1 / 0
    assert current == ["own"]
    assert gc.isenabled()
