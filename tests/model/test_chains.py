"""Random purifiers that lose their gradient, and chains that are too long to keep in memory."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import robfast
from robfast.data.sources import TensorSource
from robfast.model import chain_finding
from robfast.model.bpda import Bridging
from robfast.model.opening import Purpose, open_model
from robfast.profiling import peak_bytes
from tests import toys

CPU = torch.device("cpu")
LINEAR, IMAGES, LABELS, WORST = toys.linear(40, eps=0.03)
SIGMA = 0.01


def clamped_in_place(x):
    with torch.no_grad():
        for _ in range(3):
            x = torch.normal(x, SIGMA)
            x = x.atan().tan()
            x.clamp_(-1, 2)
    return x


@torch.no_grad()
def sampled(x):
    for _ in range(3):
        x = torch.distributions.Normal(x, SIGMA).sample()
        x = x.exp().log_().clamp_(-1, 2)
    return x


def by_keywords(x):
    with torch.no_grad():
        x = x.clone()
        for _ in range(3):
            x.copy_(torch.normal(mean=x, std=torch.full_like(x, SIGMA)))
            torch.clamp_(x, min=-1, max=2)
    return x


def added_in_place(x):
    with torch.no_grad():
        x = x.detach().clone()
        for _ in range(3):
            x += torch.empty_like(x).normal_(0, SIGMA)
            x = (x / 4).sigmoid()
            x.logit_().mul_(4)
    return x


def through_a_view(x):
    with torch.no_grad():
        x = torch.normal(x, SIGMA).exp()
        x.view(len(x), -1).clamp_(0.1, 9)
        x[:, :1].clamp_(0.1, 9)
        return x.log()


def into_out(x):
    with torch.no_grad():
        x = torch.normal(x, SIGMA)
        torch.clamp(x, -1, 2, out=x)
    return x


def in_inference_mode(x):
    with torch.inference_mode():
        x = torch.normal(x, SIGMA).clamp_(-1, 2)
    return x.clone()


def through_data(x):
    x = torch.normal(x, SIGMA)
    x.data.clamp_(-1, 2)
    return x


@pytest.mark.parametrize(
    "purify",
    [
        clamped_in_place,
        sampled,
        by_keywords,
        added_in_place,
        through_a_view,
        into_out,
        in_inference_mode,
        through_data,
    ],
)
def test_a_purifier_that_only_adds_noise_protects_nothing(purify):
    result = robfast.evaluate(lambda x: LINEAR(purify(x)), IMAGES, LABELS, 0.03, draws=4)
    undefended = (LINEAR(result.adversarial).argmax(1) == LABELS).float().mean()
    assert undefended <= (WORST > 0).float().mean() + 0.05 < result.clean_accuracy - 0.2
    assert "Square" not in " ".join([*result.warnings, result.methods()])


class Denoiser(nn.Module):
    def __init__(self, writes=False):
        super().__init__()
        self.writes = writes
        self.level = nn.Linear(1, 512)
        self.widen = nn.Linear(36, 512)
        self.activation = nn.ReLU(inplace=writes)
        self.narrow = nn.Linear(512, 36)

    def forward(self, x, *, time):
        scale = 1 + 0.1 * (random.random() + np.random.rand() + torch.rand(len(x), 512))
        hidden = self.widen(torch.normal(x, SIGMA) if self.writes else x)
        hidden += self.level(time)
        return self.narrow(self.activation(hidden) * scale)


class Diffusion(nn.Module):
    def __init__(self, steps, has_gradient=True):
        super().__init__()
        torch.manual_seed(0)
        self.steps = steps
        self.has_gradient = has_gradient
        self.denoiser = Denoiser(writes=not has_gradient)
        self.classifier = LINEAR

    def forward(self, images):
        with torch.set_grad_enabled(self.has_gradient and torch.is_grad_enabled()):
            x = images.flatten(1)
            for step in range(self.steps):
                x = x + 0.02 * self.denoiser(x, time=torch.tensor([step / self.steps]))
        return self.classifier(x.view_as(images))


@pytest.fixture
def short_chains(monkeypatch):
    monkeypatch.setattr(chain_finding, "LEAST_SPARED", 1000)


def opened(model):
    return open_model(model, TensorSource(IMAGES, LABELS), CPU, purpose=Purpose.ATTACK)


def gradient_of(judge):
    def bridged(x):
        return judge.differentiable.bridged(x, Bridging({}, otherwise=0.3))

    x = IMAGES.clone().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(judge.with_same_draws(bridged, seed=0)(x)[:, 0].sum(), x)[0]


@pytest.mark.usefixtures("short_chains")
@pytest.mark.parametrize("has_gradient", [True, False])
def test_checkpoints_give_the_same_gradient_in_a_fraction_of_the_memory(has_gradient):
    with opened(Diffusion(20, has_gradient)) as judge:
        assert judge.differentiable.chain.steps == ["denoiser"]
        state = torch.get_rng_state()
        checkpointed = gradient_of(judge)
        assert torch.equal(state, torch.get_rng_state())
        memory = peak_bytes(lambda: gradient_of(judge), CPU)
        judge.differentiable.chain = None
        assert checkpointed.any()
        assert torch.equal(checkpointed, gradient_of(judge))
        assert memory < peak_bytes(lambda: gradient_of(judge), CPU) / 3


@pytest.mark.usefixtures("short_chains")
@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_chain_is_attacked_and_left_without_hooks(has_gradient):
    model = Diffusion(3, has_gradient)
    result = robfast.evaluate(model, IMAGES[:16], LABELS[:16], 0.05, passes=40)
    assert result.robust_accuracy < result.clean_accuracy - 0.3
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


@pytest.mark.usefixtures("short_chains")
def test_a_step_with_a_generator_of_its_own_is_not_repeated():
    model = Diffusion(3)
    generator = torch.Generator().manual_seed(0)
    model.denoiser.widen.register_forward_hook(
        lambda _, __, output: output + torch.randn(output.shape, generator=generator)
    )
    with opened(model) as judge:
        assert judge.differentiable.chain is None


def test_a_small_chain_is_kept_whole():
    with opened(Diffusion(3)) as judge:
        assert judge.differentiable.chain is None
