"""What a GPU would meet, as far as a CPU can stand in for one."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError, bundled
from robfast.compat import AutoAttack
from robfast.engine import loop
from robfast.kernels import dispatch
from robfast.model import opening
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_behind
from robfast.model.precision import Tf32
from robfast.search.smoothing import PLAIN
from robfast.tuning import search_copy, tuner
from tests import toys

CUDA = torch.device("cuda", 0)


def small_job():
    return bundled.model(), *(part[:20] for part in bundled.data()), bundled.EPS


def test_graphs_end_with_their_call(monkeypatch):
    class Graph:
        def __init__(self, model, *_):
            self.model, self.cycle = model, self  # as torch's is
            graphs.append(weakref.ref(self))

        def __call__(self, *inputs):
            return self.model(*inputs)

    graphs = []
    monkeypatch.setattr(search_copy, "capture", Graph)
    gc.disable()
    try:
        result = robfast.evaluate(*small_job(), tune="graphs", batch_size=16)
        assert result.tuning == "frozen+graphs"
        assert [graph() for graph in graphs] == [None, None]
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
def test_out_of_memory_in_a_trial_halves_the_batch_and_keeps_the_tuning(monkeypatch, capsys):
    def capture(model, images, *_):
        if len(images) > 16:
            raise torch.OutOfMemoryError
        return model

    monkeypatch.setattr(search_copy, "capture", capture)
    off, tuned = (robfast.evaluate(*small_job(), tune=t, batch_size=64) for t in ("off", "graphs"))
    assert (tuned.tuning, tuned.summary()["batch_size"]) == ("frozen+graphs", 16)
    assert tuned.backwards[0] - off.backwards[0] < 20  # trials do not fill a batch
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

    monkeypatch.setattr(search_copy, "capture", lambda model, *_: model)
    forms, images = dict.fromkeys([64, 128, 256], torch.sin), torch.zeros(256, 1)
    graphs, batch = search_copy.Graphs(forms, torch.sin, images, PLAIN), BatchSize(256)
    batch.holders.add(graphs)
    assert (batch.fitting(work, 4), batch.rows, [*graphs.buckets]) == (2, 128, [64, 128])


def test_a_failed_capture_puts_the_stream_back(monkeypatch):
    @contextmanager
    def stream(own):
        try:
            yield
        finally:
            current[0] = own

    def fail(*_):
        current[0] = "side"
        raise RuntimeError("capture failed")

    current = ["own"]
    stand_ins = {"stream": stream, "current_stream": lambda _: current[0], "device": nullcontext}
    stand_ins |= {"get_sync_debug_mode": int, "set_sync_debug_mode": str}
    for name, stand_in in (stand_ins | {"make_graphed_callables": fail}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with pytest.raises(RuntimeError, match="capture failed"):
        search_copy.capture(torch.sin, torch.zeros(2, 3))
    assert current == ["own"]


def test_long_rows_are_tried_at_their_own_length_a_few_at_a_time(monkeypatch):
    def step(state, gradient, commands, seed):
        seen.append((len(commands), state.shape[2]))
        return dispatch.cpp_step(state, gradient, commands, seed)

    seen = []
    monkeypatch.setattr(dispatch, "load", lambda _: step)
    monkeypatch.setattr(dispatch, "LONGEST_TRIAL", 28)
    assert dispatch.checked("cpp", torch.device("cpu"), 100, thresholds=True) == "cpp"
    assert seen == [(10, 100)] * 3 + [(6, 100)]


def test_a_function_gets_its_images_where_its_model_is():
    model, images = nn.Sequential(nn.Linear(3, 2, device="meta")), torch.rand(2, 3)

    def elsewhere(x):
        model(x.to("meta"))
        return x + model[0].weight[0]

    assert device_behind(elsewhere, images).type == "meta"
    assert device_behind(lambda x: model(x.to("meta")), images).type == "cpu"
    assert model.training


def test_a_drop_in_stays_in_float32_unless_asked_and_then_says_so(monkeypatch, capsys):
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "reduced_precisions", lambda _: pytest.fail("asked"))
    monkeypatch.setattr(tuner, "SHORTEST_TIMED_JOB", 0)
    model, images, labels, eps = small_job()
    for options, is_reduced in (({}, False), ({"tune": "bf16"}, True)):
        AutoAttack(model, eps=eps, version="race", **options).run_standard_evaluation(
            images, labels
        )
        assert ("bfloat16" in capsys.readouterr().out) == is_reduced


@pytest.mark.parametrize("way", ["evaluate", "folder", "goal", "curve", "perturb", "data set"])
def test_another_default_device_is_left_to_the_model(way, tmp_path):
    """Any tensor that robfast made there would have no values."""
    model, images, labels, eps = small_job()
    calls = {
        "evaluate": lambda: robfast.evaluate(model, images, labels, eps, tune="fused").adversarial,
        "folder": lambda: robfast.evaluate(model, images, labels, eps, out=tmp_path).adversarial,
        "goal": lambda: (
            robfast.evaluate(
                model, images, labels.tolist(), eps, top=2, levels=256, mean=0, std=1
            ).adversarial
        ),
        "curve": lambda: (
            robfast.curve(model, images[:4], labels[:4], "L2", effort="fast").distances
        ),
        "perturb": lambda: robfast.perturb(model, images, labels, eps, seed=0, tune="off"),
        "data set": lambda: robfast.evaluate(model, [*zip(images, labels, strict=True)]).robust,
    }
    with torch.device("meta"):
        got = calls[way]()
    assert torch.equal(got, calls[way]())


def test_apples_gpu_is_refused_by_name():
    with pytest.raises(InputError, match="float64"):
        robfast.evaluate(*toys.wavy(), device="mps")


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("attack", ["race", "cr"])
def test_hiding_the_hosts_work_changes_no_result(monkeypatch, attack):
    def hiding(engine, *given):
        original(engine, *given)
        engine.hides_host_work = True

    (model, images, labels), original = toys.wavy(), loop.Engine.__init__
    job = toys.RowByRow(model), images, labels, 0.02, attack
    plain = robfast.evaluate(*job, batch_size=5)
    monkeypatch.setattr(loop.Engine, "__init__", hiding)
    hidden = robfast.evaluate(*job, batch_size=5)
    for field in ("adversarial", "forwards", "backwards", "margin"):
        assert torch.equal(getattr(hidden, field), getattr(plain, field))
