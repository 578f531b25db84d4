"""A fused network computes what the model does, with its soft slopes, or is refused."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robfast
from robfast import bundled
from robfast._core import INSTRUCTION_SETS
from robfast.core.norms import Linf
from robfast.data.sources import TensorSource
from robfast.model.adapter import Normalise
from robfast.search.calibration import calibrate
from robfast.search.smoothing import SmoothedModel
from robfast.tuning import tuner
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.lowering import NotFusible


class Around(nn.Module):
    """A function of two convolutions and a batch norm, between a stem and a head."""

    def __init__(self, middle, width=24):
        super().__init__()
        self.stem = nn.Sequential(Normalise([0.5, 0.4, 0.3], [0.2]), nn.Conv2d(3, width, 3, 1, 1))
        self.a, self.b = nn.Conv2d(width, width, 3, 1, "same"), nn.Conv2d(width, width, 3, 2, 1)
        self.norm, self.middle, self.head = nn.BatchNorm2d(width), middle, nn.LazyLinear(5)
        for _ in range(3):
            self(torch.rand(8, 3, 10, 10))
        self.eval()

    def forward(self, x):
        y = self.middle(self, self.stem(x))
        return self.head(y.view(y.size(0), -1) if y.is_contiguous() else y.flatten(1))


def in_place(m, x):
    y = m.a(x)
    y += x
    F.relu(y, inplace=True)
    return y


def through_a_view(m, x):
    y = F.avg_pool2d(x, 10)
    y.flatten(1).relu_()
    return y


def traced_swish():
    class Swish(nn.Module):
        function = staticmethod(torch.jit.trace(lambda x: x * x.sigmoid(), torch.rand(1)))

        def forward(self, x):
            return self.function(x)

    return Swish()


MIDDLES = {
    "residual": lambda m, x: (m.a(x.relu()) + x).relu(),
    "sum with its own input": lambda m, x: m.b((x + m.a(x)).relu()),
    "doubled": lambda m, x: (x + x).relu(),
    "pre-activation": lambda m, x: m.a(F.relu(m.norm(x))) + x,
    "in place": in_place,
    "through a view": through_a_view,
    "shortcut": lambda m, x: F.pad(m.b(x).sigmoid() + x[:, :, ::2, ::2], (0, 0, 0, 0, 3, 9)),
    "ramps": lambda m, x: F.leaky_relu(m.a(F.relu6(x * 9)), 0.1).clamp(-0.3, 1),
    "smooth": lambda m, x: F.gelu(m.b(F.silu(m.a(x.tanh())))),
    "max pooling": lambda m, x: F.max_pool2d(
        m.a(F.max_pool2d(x, 3, 2, 1)), 2, ceil_mode=True
    ).relu(),
    "averages": lambda m, x: F.adaptive_avg_pool2d(F.avg_pool2d(x.relu(), 3, 1, 1), 2),
    "mean": lambda m, x: F.dropout(x.relu().mean((2, 3)), training=False) / 2 - 1,
    "unused": lambda m, x: [m.a(x).relu(), m.b(x).relu()][1],
}
REFUSED = {
    "a branch on values": lambda m, x: x if x.sum() > 0 else -x,
    "a gate": lambda m, x: x * m.a(x).sigmoid(),
    "a difference": lambda m, x: x - m.a(x),
    "a map for each pixel": lambda m, x: x * torch.linspace(0, 1, 10),
    "a weighted sum": lambda m, x: torch.add(x, m.a(x), alpha=2),
    "a write to a slice": lambda m, x: [x[:, :, ::2, ::2].relu_(), x][1],
    "a large maximum": lambda m, x: F.max_pool2d(x, 10),
    "a crop": lambda m, x: x[:, :, 1:, 1:],
    "a mean of channels": lambda m, x: x.mean((1, 2)),
    "a hidden gradient": lambda m, x: x + m.a(x).detach(),
    "a pixel shuffle": lambda m, x: x.view(len(x), -1, 5, 5),
    "uncounted padding": lambda m, x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
}


@pytest.fixture(autouse=True)
def three_threads():
    found = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(found)


def calibrated(middle, width=24):
    torch.manual_seed(0)
    model, images = Around(middle, width), torch.rand(19, 3, 10, 10)
    source = TensorSource(images, torch.zeros(19))
    return model, images, calibrate(model, source, 5, Linf(0.05), 0, images.device, 8).smoothing


def both_passes(model, images, widths):
    outputs = model(images := images.clone().requires_grad_(), widths)
    return outputs.detach(), torch.autograd.grad(outputs[:, 1].sum(), images)[0]


@pytest.mark.parametrize("instruction_set", range(INSTRUCTION_SETS))
@pytest.mark.parametrize("name", MIDDLES)
def test_it_is_the_model_with_its_soft_slopes(name, instruction_set):
    model, images, view = calibrated(MIDDLES[name])
    copy, widths = FusedCopy(model, images, view), torch.linspace(-0.5, 2, 19).clamp(min=0)
    copy.network.instruction_set = instruction_set
    ours, theirs = (
        both_passes(form, images, widths) for form in (copy, SmoothedModel(model, view))
    )
    for got, want in zip(ours, theirs, strict=True):
        assert (got - want).norm() < 3e-4 * want.norm()
    assert torch.equal(copy(images), ours[0][:, :5])


@pytest.mark.parametrize("width", [24, 256])  # each thread alone, and all as a team
def test_a_row_does_not_depend_on_its_batch(width):
    model, images, view = calibrated(MIDDLES["sum with its own input"], width)
    copy, widths = FusedCopy(model, images, view), torch.rand(19)
    whole = both_passes(copy, images, widths)
    assert torch.allclose(whole[0], model(images), atol=1e-4)
    for rows in ([7], [3, 18, 0]):
        alone = both_passes(copy, images[rows], widths[rows])
        assert all(torch.equal(a, b[rows]) for a, b in zip(alone, whole, strict=True))


def test_a_shared_forward_pass_changes_nothing():
    model, images, view = calibrated(MIDDLES["max pooling"])
    network, rows = FusedCopy(model, images, view).network, np.array([4, 4, 4, 2, 4, 9, 9])
    widths, slopes = np.float32([1, 1, 0, 1, 1, 2, 2]), torch.randn(7, 5).numpy()
    shared, shared_back = network.with_pullback(images.numpy(), widths, rows)
    apart, apart_back = network.with_pullback(images.numpy()[rows], widths)
    assert np.array_equal(shared, apart)
    assert np.array_equal(shared_back(slopes), apart_back(slopes))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_one_pass_gives_a_copy_with_folded_norms_and_any_swish():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), traced_swish(), nn.BatchNorm2d(8)
    model, images = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 5)), torch.rand(9, 3, 4, 4)
    model(images)  # gives the batch norms their statistics
    expected = model.eval()(images)
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        copy = FusedCopy(model, images)
    assert linear.call_count == 1
    torch.testing.assert_close(copy(images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused(name):
    with pytest.raises(NotFusible):
        FusedCopy(Around(REFUSED[name]), torch.rand(2, 3, 10, 10))


@pytest.mark.parametrize(
    "attack", ["race", robfast.APGD(steps=10, loss="dlr"), robfast.Square(queries=100)]
)
def test_an_evaluation_finds_the_same_and_repeats_at_any_batch_size(attack):
    model, data = bundled.model(), [part[:24] for part in bundled.data()]
    off, large, small = (
        robfast.evaluate(model, *data, bundled.EPS, attack, tune=tune, batch_size=rows)
        for tune, rows in (("off", 64), ("fused", 64), ("fused", 11))
    )
    assert large.tuning == "frozen+fused"
    assert torch.equal(large.robust, off.robust)
    assert torch.equal(large.adversarial, small.adversarial)


def test_auto_fuses_what_it_can_and_says_nothing_of_the_rest(monkeypatch, capsys):
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "INSTRUCTION_SETS", 2)
    for middle, is_fused in ((MIDDLES["residual"], True), (REFUSED["a gate"], False)):
        model, images, _ = calibrated(middle)
        result = robfast.evaluate(model, images, model(images).argmax(1), 0.01, tune="float32")
        assert ("fused" in result.tuning) == is_fused
    assert "skipped" not in capsys.readouterr().err
    robfast.evaluate(model, images, model(images).argmax(1), 0.01, tune="fused")
    assert "no fused layer has this arithmetic" in capsys.readouterr().err


def assert_fuses(layers, images):
    model = nn.Sequential(*layers).eval()
    copy, widths = FusedCopy(model, images), torch.zeros(len(images))
    ours, theirs = both_passes(copy, images, widths), both_passes(lambda x, _: model(x), images, 0)
    for got, want in zip(ours, theirs, strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [1, 5, 16, 17, 32, 48])
def test_an_image_may_have_any_number_of_channels(channels, layout):
    layers = nn.Conv2d(channels, 16, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(576, 4)
    assert_fuses(layers, torch.rand(3, channels, 6, 6).contiguous(memory_format=layout))


@pytest.mark.parametrize("window", [nn.AdaptiveAvgPool2d(1), nn.AvgPool2d(2, 300)], ids=str)
def test_a_window_or_a_stride_may_be_large(window):
    layers = nn.Conv2d(1, 2, 1), nn.Tanh(), window, nn.Flatten(), nn.Linear(2, 4)
    assert_fuses(layers, torch.rand(2, 1, 300, 300))
