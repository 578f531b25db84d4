"""How the engine treats its device: one wait a step, and smaller batches when memory runs out."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import robfast
from robfast import RobfastError
from robfast.attacks import cascade
from robfast.core.norms import Linf
from robfast.core.record import Record
from robfast.data.sources import TensorSource
from robfast.engine import loop
from robfast.engine.job import Job
from robfast.model.batching import BatchSize, best_batch_size
from robfast.model.opening import Purpose, open_model
from robfast.search.search_model import SearchModel
from tests import toys


def test_a_step_reads_from_the_device_once(monkeypatch):
    """A tensor on the meta device has no values, so any other read of one raises an error."""
    rng, waits, kinds = np.random.default_rng(0), [], []

    def invented(tensor):
        if tensor.is_floating_point():
            return rng.standard_normal(tensor.shape, np.float32)
        return (
            np.ones(tensor.shape, bool)
            if tensor.dtype == torch.bool
            else rng.choice([0, 3], tensor.shape)
        )

    def download(*tensors):
        assert all(tensor.is_meta for tensor in tensors)
        return lambda: waits.append(1) or list(map(invented, tensors))

    step = loop.Engine.step
    monkeypatch.setattr(loop, "download", download)
    monkeypatch.setattr(
        loop.Engine, "step", lambda self, kind: kinds.append(kind) or step(self, kind)
    )
    model, images, labels = toys.wavy()
    logits, meta = dict(enumerate(model(images).detach().numpy())), torch.device("meta")
    attacks = cascade([robfast.ACG(steps=1, runs=1, loss="dlr"), robfast.APGD(steps=2), "race"])
    with open_model(
        model,
        TensorSource(images, labels),
        images.device,
        batch=BatchSize(4),
        purpose=Purpose.INSPECT,
    ) as judge:
        judge.probe.pair = judge.probe.pair.to(meta)
        search = replace(SearchModel.plain(judge), exact_below=0.01)
        model.to(meta)
        job, records = Job(Linf(0.02), attacks, 0), map(Record, range(24), labels.tolist())
        finished = sum(map(len, loop.Engine(job, search, "eager", logits, records)))
    assert finished == 24
    assert len(waits) == len(kinds)
    assert set(kinds) == set(loop.KINDS)


def test_a_step_has_no_hidden_sync_on_cuda(monkeypatch, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    model, images, labels = toys.wavy(device=device)
    expected, step = robfast.evaluate(model, images, labels, 0.02), loop.Engine.step

    def strict(engine, kind):
        torch.cuda.set_sync_debug_mode("error")  # which does not count waiting for an event
        try:
            return step(engine, kind)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop.Engine, "step", strict)
    assert torch.equal(robfast.evaluate(model, images, labels, 0.02).robust, expected.robust)


def cramped(model, forward_rows, backward_rows):
    def refuse(gradient):
        if len(gradient) > backward_rows:
            torch.empty(2**60, dtype=torch.uint8, device=gradient.device)

    def forward(x):
        if len(x) > forward_rows:
            raise torch.OutOfMemoryError
        if x.requires_grad:
            x.register_hook(refuse)
        return model(x)

    return forward


def test_out_of_memory_halves_the_batch_and_loses_nothing(device):
    model, images, labels = toys.wavy(device=device)
    model = toys.RowByRow(model)
    roomy = robfast.evaluate(model, images, labels, 0.02, tune="off")
    tight = robfast.evaluate(cramped(model, 13, 3), images, labels, 0.02, tune="off", batch_size=32)
    assert tight.summary()["batch_size"] in (2, 3)
    for field in ("adversarial", "forwards", "backwards"):
        assert torch.equal(getattr(tight, field), getattr(roomy, field))
    with pytest.raises(RobfastError, match="even for one image"):
        robfast.evaluate(cramped(model, 13, 0), images, labels, 0.02)


def test_larger_models_get_smaller_batches(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    image, cpu = 3072, torch.device("cpu")
    sizes = [best_batch_size(image, size, cpu) for size in (10**4, 2 * 10**5, 10**7, 10**9, 10**10)]
    assert sizes == [256, 64, 32, 2, 1]
