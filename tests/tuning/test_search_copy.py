"""The search copy computes what the model does, and the engine uses it safely."""

import threading

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError, bundled
from robfast.core.record import Passes
from robfast.tuning import cuda_graphs, tuner
from robfast.tuning.options import Tuning, parse_tuning
from robfast.tuning.rewrite import Affine, rewritten
from robfast.tuning.search_copy import SearchCopy
from robfast.tuning.trial import Trial
from tests import toys


class SwishFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Swish(nn.Module):
    def forward(self, x):
        return SwishFunction.apply(x)


class NearlySwish(nn.Module):
    def forward(self, x):
        return x * (1.1 * x).sigmoid()


class Tricky(nn.Module):
    """Only the first batch norm may be folded: the second's input also goes round it."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), Swish())
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.head = nn.Sequential(NearlySwish(), nn.Flatten(), nn.Linear(32 * 9, 4))

    def forward(self, x):
        x = self.conv(self.stem(x))
        return self.head(self.norm(x) + x)


@pytest.fixture
def tricky(device):
    torch.manual_seed(0)
    model, images = Tricky().to(device), torch.rand(24, 3, 8, 8, device=device)
    for _ in range(20):
        model(images)  # gives the batch norms their statistics
    return model.eval(), images, model(images).argmax(1)


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 0].sum(), images)[0]


def test_what_is_rewritten(tricky):
    model, images, _ = tricky
    copy = rewritten(model.cpu(), images.cpu(), Tuning.FROZEN)  # CUDA's also fuses activations
    assert [type(layer) for layer in copy.stem] == [nn.Conv2d, nn.Identity, nn.SiLU]
    assert (type(copy.norm), type(copy.head[0])) == (Affine, NearlySwish)
    assert not any(parameter.requires_grad for parameter in copy.parameters())
    assert [type(layer) for layer in model.stem] == [nn.Conv2d, nn.BatchNorm2d, Swish]


def skip_unless_it_runs(tune, device):
    if ("native" in tune and device.type != "cpu") or ("graphs" in tune and device.type != "cuda"):
        pytest.skip(f"{tune} is not for {device.type}")


@pytest.mark.parametrize(
    "tune",
    [
        "frozen",
        "channels-last",
        "native",
        "bf16",
        "fp16",
        pytest.param("compile", marks=pytest.mark.slow),
        pytest.param("native+compile", marks=pytest.mark.slow),
        "graphs",
        pytest.param("fp16+compile+graphs", marks=pytest.mark.slow),
    ],
)
def test_a_pinned_tuning_is_used_repeats_and_finds_what_the_model_does(tricky, tune, device):
    skip_unless_it_runs(tune, device)
    model, images, labels = tricky
    off = robfast.evaluate(model, images, labels, 0.01, tune="off")
    first = robfast.evaluate(model, images, labels, 0.01, tune=tune, batch_size=16)
    again = robfast.evaluate(model, images, labels, 0.01, tune=first.tuning, batch_size=16)
    assert parse_tuning(first.tuning) == parse_tuning(tune)
    assert torch.equal(first.robust, off.robust)
    assert 0 < off.robust_accuracy < 1
    assert not first.warnings
    if device.type == "cpu":  # cuDNN's backward passes may add in any order
        assert torch.equal(first.adversarial, again.adversarial)


def test_fp16_keeps_the_signs_and_size_of_tiny_gradients(tricky):
    model, images, _ = tricky
    for parameter in model.head.parameters():
        parameter.data *= 1e-7
    ours, theirs = gradient(SearchCopy(model, images, Tuning.FP16), images), gradient(model, images)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_size_is_captured_once_it_is_common_and_its_warm_up_is_counted(tricky, monkeypatch):
    model, images, _ = tricky
    sizes = []
    monkeypatch.setattr(
        cuda_graphs, "Captured", lambda form, _: lambda x: sizes.append(len(x)) or form(x)
    )
    passes = Passes()
    copy = SearchCopy(model, images, Tuning.GRAPHS, passes=passes)
    for count in [1, 24] + [13] * cuda_graphs.COMMON_CALLS + [9, 24]:
        torch.testing.assert_close(
            gradient(copy, images[:count]), gradient(model, images[:count]), atol=1e-3, rtol=0
        )
    assert sizes == [8, 16, 16]
    assert tuple(passes) == (8 + 8 + 16, 8 + 8 + 16)


def test_padding_adds_at_most_seven_rows_or_a_quarter():
    for rows in range(1, 1025):
        assert rows <= cuda_graphs.padded_size(rows) <= max(rows + 7, 1.25 * rows)


def uncopyable(model):
    model.lock = threading.Lock()
    return model


def changed_by_copying(model):
    model.register_forward_hook(lambda net, _, z: z if net is model else -z)
    return model


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (uncopyable, "cannot pickle"),
        (changed_by_copying, "logits differ"),
        (lambda model: model.forward, "not an nn.Module"),
    ],
)
def test_a_model_that_cannot_be_tuned_runs_as_given(tricky, capsys, spoil, reason):
    model, images, labels = tricky
    off = robfast.evaluate(model, images, labels, 0.01, tune="off")
    result = robfast.evaluate(spoil(model), images, labels, 0.01, tune="frozen")
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert result.tuning == "off"
    assert torch.equal(result.adversarial, off.adversarial)


def test_a_failed_compilation_keeps_the_rest(tricky, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    assert robfast.evaluate(*tricky, 0.01, tune="compile").tuning == "frozen"
    assert "skipped frozen+compile" in capsys.readouterr().err


def test_reduced_precision_is_refused_where_it_would_hide_eps(tricky, capsys):
    assert robfast.evaluate(*tricky, 1e-5, tune="bf16").tuning == "off"
    assert "too coarse" in capsys.readouterr().err


@pytest.mark.parametrize("copies_win", [True, False])
def test_auto_follows_the_trial_and_counts_its_passes(monkeypatch, copies_win):
    def seconds(trial, model):
        trial.run(model)
        return 1 + (isinstance(model, SearchCopy) != copies_win)

    monkeypatch.setattr(Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "COMPILE_SAVING", 0)
    monkeypatch.setattr(tuner, "reduced_precisions", lambda _: [])
    model, rows = bundled.model(), []
    model.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    result = robfast.evaluate(model, *(part[:20] for part in bundled.data()), bundled.EPS)
    assert result.tuning == ("frozen+channels-last+native" if copies_win else "off")
    assert result.forwards.sum() == sum(rows)


@pytest.mark.parametrize(("share", "is_reduced"), [(0.9, False), (0.5, True)])
def test_auto_gives_up_precision_only_for_a_large_saving(monkeypatch, share, is_reduced):
    def seconds(_, model):
        return share if isinstance(model, SearchCopy) and model.tuning.dtype else 1

    monkeypatch.setattr(Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "COMPILE_SAVING", 0)
    monkeypatch.setattr(tuner, "SHORTEST_TIMED_JOB", 0)
    monkeypatch.setattr(tuner, "reduced_precisions", lambda _: [tuner.Tuning.BF16])
    result = robfast.evaluate(bundled.model(), *(part[:20] for part in bundled.data()), bundled.EPS)
    assert ("bf16" in result.tuning) == is_reduced


@pytest.mark.parametrize(("fewest", "is_timed"), [(100, False), (10**6, True)])
def test_a_mostly_linear_network_takes_bf16_without_timing(monkeypatch, fewest, is_timed):
    timed = []
    monkeypatch.setattr(Trial, "seconds", lambda _, model: timed.append(model) or 1)
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)
    monkeypatch.setattr(tuner, "FEWEST_LINEAR_WEIGHTS", fewest)
    monkeypatch.setattr(tuner, "reduced_precisions", lambda _: [Tuning.BF16])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.LayerNorm(16), nn.Linear(16, 3))
    images = torch.rand(12, 3, 4, 4)
    result = robfast.evaluate(model.eval(), images, model(images).argmax(1), 0.05)
    assert (bool(timed), "bf16" in result.tuning) == (is_timed, not is_timed)


def test_auto_skips_a_tiny_job(monkeypatch):
    monkeypatch.undo()
    assert robfast.evaluate(*toys.wavy(n=4)).tuning == "off"


@pytest.mark.parametrize("tune", ["fast", "bf16+fp16", "native+bf16", ""])
def test_a_bad_tuning_is_refused(tune):
    with pytest.raises(InputError, match=r"tun(e|ing)"):
        robfast.evaluate(*toys.wavy(), tune=tune)
