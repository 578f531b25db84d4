"""Models that take gradients, set a precision, count their calls or seed their noise themselves."""

import copy
import itertools
import time

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError, RobfastWarning, losses
from robfast.model import independence
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear()


def evaluate(model, **settings):
    return robfast.evaluate(model, IMAGES, LABELS, 0.02, **settings)


class Purifier(nn.Module):
    """It takes a gradient step too small to change a verdict."""

    def __init__(self, grad_mode):
        super().__init__()
        self.network = copy.deepcopy(MODEL)
        self.grad_mode = grad_mode

    def forward(self, x):
        if self.grad_mode == "left on":
            torch.set_grad_enabled(True)
        with torch.set_grad_enabled(self.grad_mode == "scoped" or torch.is_grad_enabled()):
            point = x.detach().requires_grad_()
            self.network(point).logsumexp(1).sum().backward()
            return self.network(x + 1e-9 * point.grad)


@pytest.mark.parametrize("grad_mode", ["scoped", "left on", "taken for granted"])
@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize("had_gradient", [False, True])
def test_a_backward_pass_in_forward_works_and_leaves_no_trace(grad_mode, is_function, had_gradient):
    purifier = Purifier(grad_mode)
    weight = purifier.network[1].weight
    weight.grad = gradient = torch.ones_like(weight) if had_gradient else None
    model = (lambda x: purifier(x)) if is_function else purifier
    assert torch.equal(evaluate(model).robust, WORST > 0)
    assert robfast.curve(model, IMAGES[:4], LABELS[:4]).distances.isfinite().all()
    assert not robfast.perturb(model, IMAGES, LABELS, 0.02).requires_grad
    assert weight.grad is gradient
    assert gradient is None or (gradient == 1).all()


def test_an_unregistered_module_keeps_its_gradients_too():
    class Outer(nn.Module):
        def forward(self, x):
            return purifier(x)

    purifier = Purifier("scoped")
    assert torch.equal(evaluate(Outer()).robust, WORST > 0)
    assert purifier.network[1].weight.grad is None


@pytest.mark.parametrize("way", ["bfloat16", "float16", "autocast"])
def test_a_models_own_precision_hides_no_gradient(way):
    model, images, labels = toys.wavy()
    dtype = torch.float16 if way == "float16" else torch.bfloat16
    first, second = (weight.detach().to(dtype) for weight in (model.first, model.second))

    def network(x):
        if way == "autocast":
            with torch.autocast("cpu", dtype):
                return model(x) + 30
        return (x.flatten(1).to(dtype) @ first).sin() @ second + 30

    def half_hidden(x):
        hidden = x.flip(1)
        if hidden.requires_grad:
            hidden.register_hook(torch.zeros_like)
        return network(x) + network(hidden)

    def is_accused(function):
        result = robfast.evaluate(function, images, labels, 0.02, robfast.PGD(steps=1))
        return any("hides a part" in warning for warning in result.warnings)

    assert not is_accused(network)
    assert is_accused(half_hidden)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = copy.deepcopy(MODEL)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("offsets", torch.zeros(4))

    def forward(self, x):
        self.calls.data += 1
        return self.network(x) + self.offsets


def test_a_counter_is_no_weight_but_another_buffer_is(tmp_path):
    model = Counting()
    for _ in range(2):
        assert torch.equal(evaluate(model, out=tmp_path).robust, WORST > 0)
        model(IMAGES)
    model.offsets += 1e-7
    with pytest.raises(InputError, match=r"another job \(weights"):
        evaluate(model, out=tmp_path)


@pytest.mark.parametrize("entry", [evaluate, lambda model: robfast.curve(model, IMAGES, LABELS)])
def test_state_that_shows_only_during_the_attack_is_refused(entry):
    state = {"gradient passes": 0}

    def tiring(x):
        state["gradient passes"] += x.requires_grad
        return MODEL(x) + (state["gradient passes"] > 3) * torch.tensor([0.5, 0, 0, 0])

    with pytest.raises(InputError, match="changed during the job"):
        entry(tiring)


def test_a_folder_keeps_no_verdict_of_a_model_that_changed(tmp_path):
    calls = itertools.count()
    with pytest.raises(InputError, match="changed during the job"):
        evaluate(lambda x: MODEL(x) * (1 + (next(calls) > 35)), out=tmp_path)
    with pytest.raises(InputError, match="only 0 of 60 samples"):
        robfast.load(tmp_path)


def seeded_by(next_seed, is_global):
    def model(x):
        generator = torch.default_generator if is_global else torch.Generator()
        generator.manual_seed(next_seed())
        return MODEL(x + 0.1 * torch.randn(x.shape[1:], generator=generator))

    return model


@pytest.mark.parametrize("is_global", [True, False])
def test_a_seed_that_outlasts_the_job_is_refused(is_global):
    calls = itertools.count()
    with pytest.raises(InputError, match="seeds its own random noise"):
        evaluate(seeded_by(lambda: next(calls) // 500, is_global))


def test_a_seed_from_the_clock_is_refused(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    with pytest.raises(InputError, match="seeds its own random noise"):
        evaluate(seeded_by(lambda: len(pauses), is_global=False))


def test_a_fixed_seed_makes_an_ordinary_model(monkeypatch):
    monkeypatch.setattr(independence, "SEED_SECONDS", 0)
    noise = 0.1 * torch.randn(1, 6, 6, generator=torch.Generator().manual_seed(0))
    result = evaluate(seeded_by(lambda: 0, is_global=True))
    assert torch.equal(result.robust, evaluate(lambda x: MODEL(x + noise)).robust)


def log_of_logits(outputs, labels):
    return (outputs - 99).log().sum(1)


def with_nan_gradient(outputs, labels):
    return (0 * outputs).sum(1).sqrt()


@pytest.mark.parametrize(
    ("attack", "loss"),
    [("pgd", log_of_logits), ("fgsm", with_nan_gradient), ("apgd-ce", with_nan_gradient)],
)
def test_perturb_says_when_nan_kept_it_from_attacking(attack, loss):
    with pytest.warns(RobfastWarning, match="NaN .* 60 of 60 images"):
        robfast.perturb(MODEL, IMAGES, LABELS, 0.02, attack, loss=loss)


def test_a_margin_that_is_nan_at_every_success_is_refused():
    def root(logits, labels):
        return (-losses.margin(logits, labels, labels)).sqrt()

    with pytest.raises(InputError, match="your margin was NaN"):
        evaluate(MODEL, margin=root)


def test_a_nan_margin_is_not_blamed_on_the_model():
    with pytest.raises(InputError, match="your loss or margin is NaN"):
        evaluate(MODEL, margin=log_of_logits)
    with pytest.raises(InputError, match="your loss or margin is NaN"):
        robfast.perturb(MODEL, IMAGES, LABELS, 0.02, "apgd-ce", loss=log_of_logits)
