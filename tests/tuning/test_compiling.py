"""Repeated blocks share their compiled code at every batch size, and keep their soft slopes."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import robfast
from robfast.search.activations import ActivationInputs
from robfast.search.smoothing import SmoothedModel, Smoothing
from robfast.tuning import tuner
from robfast.tuning.compiling import repeated_blocks
from robfast.tuning.options import Tuning
from robfast.tuning.search_copy import SearchCopy
from robfast.tuning.trial import Trial
from tests.tuning.families import FAMILIES, ensemble, logits_and_gradient

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiler")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 4, 3, padding=1)
        self.second = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return (x + self.second(self.first(x).relu_())).relu()


def residual_network(device):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 4, 3), nn.ReLU()
    head = nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3)
    model = nn.Sequential(*stem, Block(), Block(), Block(), *head)
    return model.to(device).eval(), torch.rand(12, 3, 6, 6, device=device)


def assert_same_soft_gradients(model, images):
    """Returns the number of graphs that were compiled."""
    scales = []
    with ActivationInputs(lambda x: scales.append(x.new_empty(x.shape[1]).uniform_())):
        smoothing = Smoothing(model(images).shape[1], scales)
    counters.clear()
    copy = SearchCopy(model, images, Tuning.FROZEN | Tuning.COMPILE, smoothing)
    for rows in (len(images), 3, 1):
        widths = torch.linspace(0.5, 1, rows, device=images.device)
        ours = logits_and_gradient(copy, images[:rows], widths)
        theirs = logits_and_gradient(SmoothedModel(model, smoothing), images[:rows], widths)
        for found, expected in zip(ours, theirs, strict=True):
            assert (found - expected).norm() < 1e-3 * expected.norm()
    return counters["stats"]["unique_graphs"]


def test_blocks_with_their_own_soft_slopes_are_compiled_once(device):
    assert assert_same_soft_gradients(*residual_network(device)) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiles_fewer_graphs_than_it_has_blocks(family, device):
    model, images = ensemble(family, device)
    blocks = repeated_blocks(model)
    assert len({type(block) for block in blocks}) == 1
    assert 0 < assert_same_soft_gradients(model, images) < len(blocks)


@pytest.mark.parametrize("is_long", [True, False])
def test_auto_compiles_for_a_long_job(monkeypatch, is_long):
    def seconds(_, model):
        tuning = model.tuning if isinstance(model, SearchCopy) else Tuning.OFF
        return 0.5 if Tuning.COMPILE in tuning else 1

    monkeypatch.setattr(Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "MOST_NATIVE_WEIGHTS", 0)
    monkeypatch.setattr("robfast.pipeline.stages.FORWARDS_PER_GRADIENT", 1e9 if is_long else 1)
    model, images = residual_network("cpu")
    result = robfast.evaluate(model, images, model(images).argmax(1), 0.01, tune="float32")
    assert ("compile" in result.tuning) == is_long
