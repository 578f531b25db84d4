"""A copy in half precision casts only at its two ends, or else falls back on autocast."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import robfast
from robfast.tuning.options import parse_tuning
from robfast.tuning.precision import Float32
from robfast.tuning.search_copy import SearchCopy
from tests.tuning.families import FAMILIES, ensemble, logits_and_gradient


class Casts(TorchDispatchMode):
    """Collects the shapes of the batches whose type is changed."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_cast = op is torch.ops.aten._to_copy.default and result.dtype != args[0].dtype
        if is_cast and result.shape[:1] == (self.rows,):
            self.shapes.append(result.shape)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_cast_only_at_its_ends(family, device):
    model, images = ensemble(family, device)
    copy = SearchCopy(model, images, parse_tuning("channels-last+bf16"))
    with Casts(len(images)) as casts:
        copy(images)
    assert [len(shape) for shape in casts.shapes] == [4, 2, 4, 2]  # images and features, twice
    assert sum(isinstance(layer, Float32) for layer in copy.network.modules()) == 2
    assert any(torch.equal(buffer.float(), model.mean) for buffer in copy.network.buffers())
    ours, theirs = (logits_and_gradient(network, images) for network in (copy, model))
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_a_write_in_place_does_not_make_a_layer_the_last(device):
    layers = nn.Flatten(2), nn.Linear(16, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 3)
    images = torch.rand(2, 3, 4, 4, device=device)
    copy = SearchCopy(nn.Sequential(*layers).to(device), images, parse_tuning("bf16"))
    weights = [weight.dtype for weight in copy.network.parameters() if weight.ndim == 2]
    assert weights == [torch.bfloat16, torch.float32]


class MixesInFloat32(nn.Module):
    def forward(self, x):
        return x @ torch.eye(x.shape[1], device=x.device)


@pytest.mark.parametrize(
    ("middle", "tuning"), [(nn.Tanh, "frozen+bf16"), (MixesInFloat32, "frozen+bf16+autocast")]
)
def test_autocast_is_the_silent_fallback(middle, tuning, capsys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), middle(), nn.Linear(8, 3)).eval()
    images = torch.rand(8, 3, 4, 4)
    result = robfast.evaluate(model, images, model(images).argmax(1), 0.05, tune="bf16")
    assert result.tuning == tuning
    assert not capsys.readouterr().err
