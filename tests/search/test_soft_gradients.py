"""Soft slopes reach every spelling of a kink, row by row, and change no output."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import robfast
from robfast import InputError, losses
from robfast.attacks.run import Attack, Move, Plan, Run, Step, judged_to_the_end
from robfast.core.norms import Linf
from robfast.data.sources import TensorSource
from robfast.search.calibration import calibrate
from robfast.tuning.options import parse_tuning
from robfast.tuning.search_copy import SearchCopy
from tests import toys

EPS = 0.1


def in_place_unassigned(x):
    x.relu_()
    return x


def on_a_view(x):
    x.view(len(x), 4, -1).relu_()
    return x


ACTIVATIONS = {
    "module": nn.ReLU(),
    "module in place": nn.ReLU(inplace=True),
    "functional": functional.relu,
    "torch": torch.relu,
    "method": lambda x: x.relu(),
    "method in place": in_place_unassigned,
    "view in place": on_a_view,
    "operator": torch.ops.aten.relu.default,
    "leaky": nn.LeakyReLU(0.2, inplace=True),
    "prelu": nn.PReLU(4),
    "relu6": lambda x: functional.relu6(12 * x),
    "hardtanh": nn.Hardtanh(-0.2, 0.3),
    "clamp": lambda x: x.clamp(min=0),
    "clip": lambda x: torch.clip(x, -0.1, 0.2),
    "clamp_max": lambda x: x.clamp_max_(0.1),
    "pool": nn.MaxPool2d(3, 1, 1),
    "functional pool": lambda x: torch.max_pool2d(x, [3], 1, 1),
}


class Net(nn.Module):
    def __init__(self, kink=torch.relu):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.kink, self.head = nn.Conv2d(3, 4, 3), kink, nn.Linear(4 * 36, 5)

    def forward(self, x):
        return self.head(self.kink(self.conv(x - 0.5)).flatten(1))


def pictures(device="cpu", n=8):
    return torch.rand(n, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)


def view_of(model, images, rows=8):
    source = TensorSource(images, torch.zeros(len(images), dtype=torch.long))
    return calibrate(model, source, 5, Linf(EPS), 0, images.device, rows).smoothing


def passed(run, images, *widths):
    x = images.clone().requires_grad_()
    outputs = run(x, *widths)
    return outputs.detach(), torch.autograd.grad(outputs[:, 0].sum(), x)[0]


def through(model, images, widths, view=None):
    view = view or view_of(model, images)
    return passed(lambda x: view.run(model, x, torch.tensor(widths).to(x.device)), images)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_row_has_its_own_width_and_the_outputs_are_exact(name, device):
    model, images = Net(ACTIVATIONS[name]).to(device), pictures(device)
    outputs, true = passed(model, images)
    same, mixed = through(model, images, [0.0, 1.0] * 4)
    assert torch.equal(same, outputs)
    torch.testing.assert_close(mixed[::2], true[::2])
    torch.testing.assert_close(mixed[1::2], through(model, images, [1.0] * 8)[1][1::2])
    assert 0.05 < (mixed - true)[1::2].norm() / true[1::2].norm() < 1


def test_the_slope_is_a_sigmoid_in_units_of_the_noise():
    model, images = Net(), pictures()
    (scale,) = view_of(model, images).scales
    expected = EPS * model.conv.weight.flatten(1).norm(dim=1)
    torch.testing.assert_close(scale, expected, rtol=0.1, atol=0)
    x = images.clone().requires_grad_()
    inputs, spread = model.conv(x - 0.5), 0.5 * scale[:, None, None]
    smooth = model.head((spread * functional.softplus(inputs / spread)).flatten(1))
    (formula,) = torch.autograd.grad(smooth[:, 0].sum(), x)
    torch.testing.assert_close(through(model, images, [0.5] * 8)[1], formula, atol=1e-5, rtol=0)


@pytest.mark.parametrize("part", [1, 3])
def test_a_model_may_work_through_its_batch_in_parts(part):
    model, images, widths = Net(), pictures(), [0.0, 0.3, 1.0, 2.0] * 2
    parted = through(lambda x: torch.cat(list(map(model, x.split(part)))), images, widths)
    torch.testing.assert_close(parted, through(model, images, widths))


@pytest.mark.usefixtures("untuned")
def test_the_batch_size_changes_nothing(device):
    model, images = toys.RowByRow(Net().to(device)), pictures(device, 20)
    labels = model(images).argmax(1)
    first, *others = (
        robfast.evaluate(model, images, labels, 0.02, batch_size=size) for size in (64, 1, 3)
    )
    assert 0 < first.robust_accuracy < 1
    for other in others:
        assert torch.equal(first.adversarial, other.adversarial)
        assert torch.equal(first.forwards, other.forwards)


@pytest.mark.parametrize(
    "tune",
    [
        "native",
        "bf16",
        "fp16",
        pytest.param("compile", marks=pytest.mark.slow),
        pytest.param("native+compile", marks=pytest.mark.slow),
        "graphs",
    ],
)
@pytest.mark.usefixtures("quick_compiler")
def test_a_tuned_copy_has_the_same_soft_gradients(tune, device, monkeypatch):
    if "native" in tune and device.type != "cpu":
        pytest.skip("for a CPU")
    if device.type != "cuda":
        monkeypatch.setattr("robfast.tuning.cuda_graphs.Captured", lambda form, *_: form)
    kinks = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d((3, 1), 1, (1, 0)))
    model, images = nn.Sequential(Net(kinks), nn.Sigmoid()).to(device), pictures(device, 16)
    view, widths = view_of(model, images), torch.linspace(0.1, 1, 16, device=device)
    copy = SearchCopy(model, images, parse_tuning(tune), view)
    assert view.tap
    assert len(view.scales) == 2
    for rows in (16, 11):
        ours = passed(copy, images[:rows], widths[:rows])
        theirs = through(model, images[:rows], widths[:rows].tolist(), view)
        for a, b in zip(ours, theirs, strict=True):
            assert (a - b).norm() < (0.05 if "16" in tune else 1e-4) * b.norm()


@pytest.mark.parametrize(
    "hidden",
    [
        lambda: torch.jit.trace(Net(), pictures()),
        lambda: Net(lambda x: x.relu().sqrt()),
        lambda: Net(lambda x: checkpoint(lambda v: v.relu().exp(), x, use_reentrant=False)),
        lambda: Net(lambda x: x.flatten().relu().view_as(x)),
        pytest.param(
            lambda: torch.compile(Net().forward, backend="aot_eager"), marks=pytest.mark.slow
        ),
    ],
    ids=["TorchScript", "infinite slope", "recomputed", "no rows", "compiled function"],
)
def test_where_they_may_not_apply_the_race_goes_on(hidden):
    model, images = hidden(), pictures(n=20)
    labels = model(images).argmax(1)
    race, cr = (robfast.evaluate(model, images, labels, 0.04, name) for name in ("race", "cr"))
    assert race.robust.sum() <= cr.robust.sum() < 20
    assert not race.warnings


@dataclass
class OneStep(Attack):
    soft: float
    needs_survey: bool = True

    def search(self, sample):
        steps = judged_to_the_end([Step(1, soft=self.soft)])
        yield [Run(Plan(steps, losses.margin, Move.CLEAN))]


def dormant(x):
    """The rival's only unit is off at the clean image, and on at a corner of the ball."""
    rival = 10 * (x.sum(1, keepdim=True) - 8.8).relu()
    return torch.cat([torch.ones_like(rival), rival], 1)


def test_a_soft_step_wakes_a_unit_that_the_true_gradient_cannot_see():
    job = dormant, torch.full((1, 16), 0.5), [0], EPS
    assert robfast.evaluate(*job, OneStep(0)).robust.item()
    assert not robfast.evaluate(*job, OneStep(0.5)).robust.item()
    with pytest.raises(InputError, match="needs_survey"):
        robfast.evaluate(*job, OneStep(0.5, needs_survey=False))


@pytest.mark.slow
@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("name", ["cr", "acg", "apgd-ce", "pgd"])
def test_the_classic_attacks_keep_true_gradients_beside_soft_steps(name):
    model, images = toys.RowByRow(Net()), pictures(n=12)
    job = model, images, model(images).argmax(1), 0.02
    (classic,) = robfast.attacks.cascade(name)
    alone, first = (robfast.evaluate(*job, attack) for attack in (classic, [classic, "race"]))
    assert torch.equal(alone.adversarial[~alone.robust], first.adversarial[~alone.robust])
    assert not alone.robust.all()


def test_an_evaluator_measures_the_model_again_for_its_kept_copy():
    model, images = Net(), pictures()
    evaluator = robfast.Evaluator(images, model(images).argmax(1), 0.02, tune="frozen")
    evaluator(model)
    copy = evaluator._tuner.copy
    before = copy.smoothing.scales[0].clone()
    for parameter in model.conv.parameters():
        parameter.data *= 2
    evaluator(model)
    assert evaluator._tuner.copy is copy
    assert torch.equal(copy.smoothing.scales[0], 2 * before)
