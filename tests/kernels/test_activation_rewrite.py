"""A network with fused activations against the same one without. A CPU runs the eager form."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from robfast.core.errors import RobfastWarning
from robfast.kernels.activation import choice
from robfast.search.activations import ActivationInputs
from robfast.search.smoothing import Smoothing
from robfast.tuning.fused_activations import FusedActivations, fuse_activations
from robfast.tuning.rewrite import Affine


class Network(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, norm = body, nn.BatchNorm2d(4)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        self.a, self.b = (nn.Conv2d(4, 4, 3, 1, 1) for _ in "ab")
        self.norm = Affine(norm.requires_grad_(False))

    def forward(self, x):
        return self.body(self, x).flatten(1)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def residual(net, x):
    x = functional.relu(net.a(x), inplace=True)
    y = net.b(x)
    y += x
    y.relu_()
    return y


def pre_activation(net, x):
    for activation in (functional.silu, functional.relu6, functional.gelu):
        x = torch.add(x, net.b(activation(net.norm(x))))
    return x


def writes_to_an_operand(net, x):
    skip = x * 2
    total = net.a(x) + skip
    skip[:, 0].fill_(1)
    return total.relu()


def writes_through_a_view(net, x):
    y = net.a(x)
    part = y[:, :2]
    y += x
    part.mul_(3)
    return functional.leaky_relu(y, 0.2, inplace=True) + net.b(y).clamp(-1, 1) + part.sum()


def uses_twice(net, x):
    y = net.a(x)
    total = y + y
    scaled = net.norm(total)
    total.relu_()
    return torch.cat([scaled.relu(), scaled, total, y.relu(), y], 1)


def branches(net, x):
    y = net.a(x) + x
    return net.b(y.relu() if len(x) == 2 else -y.relu()).relu()


def mixes_activations(net, x):
    y = functional.max_pool2d(net.a(x).relu(), 2)
    y = functional.prelu(net.b(y), x.new_full((1,), 0.3))
    return functional.gelu(net.norm(y.relu()), approximate="tanh") + net.a(y).relu()


def stops_a_gradient(net, x):
    y = net.a(x)
    with torch.no_grad():
        gate = (y + x).relu() + net.b(x)
    return gate.relu() * y.relu()


def broadcasts(net, x):
    return (net.a(x) + x.mean(1, keepdim=True)).relu() + (net.b(x) + 1).relu()


def branches_on_values(net, x):
    y = net.a(x).relu()
    return Doubled.apply(net.b(y)) if y.sum() > 1e9 else y


def custom_function(net, x):
    return Doubled.apply(net.b(net.a(x).relu()))


def overwrites_what_is_saved(net, x):
    x = x * 2
    x += net.a(net.norm(x).relu())
    return x


def hooks_a_gradient(net, x):
    total = net.a(x) + x
    y = net.norm(total).relu()
    total.register_hook(lambda gradient: -gradient)
    return y


@pytest.fixture(autouse=True)
def calls(monkeypatch, device):
    """The kernels that ran, and whether each wrote a total."""
    seen, kernels = [], choice.EAGER if device.type == "cpu" else choice.load()

    def forward(*arguments):
        seen.append(("forward", arguments[-1]))
        return kernels.forward(*arguments)

    def backward(*arguments):
        seen.append(("backward", False))
        return kernels.backward(*arguments)

    monkeypatch.setattr(choice, "load", lambda: choice.Kernels(forward, backward))
    monkeypatch.setattr(choice, "failed", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    choice.checked.cache_clear()
    yield seen
    choice.checked.cache_clear()


def build(body, device, layout=torch.contiguous_format):
    torch.manual_seed(0)
    network = Network(body).requires_grad_(False).to(device, memory_format=layout)
    images = torch.randn(3, 4, 8, 8, device=device).contiguous(memory_format=layout)
    return network, fuse_activations(network, images[:2], None), images


def assert_same_passes(network, fused, images):
    scales = []
    with ActivationInputs(lambda x: scales.append(torch.rand(x.shape[1], device=x.device))):
        expected = network(images)
    torch.testing.assert_close(fused(images), expected)
    for smoothing in (Smoothing(), Smoothing(scales=scales)):
        found = []
        for model in (fused, network):
            x = images.clone().requires_grad_()
            outputs = smoothing.run(model, x, images.new_tensor([0, 0.5, 2]))
            found.append((outputs, *torch.autograd.grad(outputs.sin().sum(), x)))
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "body",
    [
        residual,
        pre_activation,
        writes_to_an_operand,
        writes_through_a_view,
        uses_twice,
        branches,
        mixes_activations,
        stops_a_gradient,
        broadcasts,
    ],
)
def test_outputs_and_soft_gradients_are_unchanged(device, body, layout):
    network, fused, images = build(body, device, layout)
    assert isinstance(fused, FusedActivations)
    assert_same_passes(network, fused, images)


@pytest.mark.parametrize(
    "body", [branches_on_values, custom_function, overwrites_what_is_saved, hooks_a_gradient]
)
def test_what_it_cannot_follow_is_not_rewritten(device, body):
    network, fused, _ = build(body, device)
    assert fused is network


def test_one_kernel_each_way_and_a_forward_pass_keeps_nothing(device, calls):
    _, fused, images = build(residual, device)
    calls.clear()
    fused(images)
    assert calls == [("forward", False)] * 2
    calls.clear()
    fused(images.requires_grad_()).sum().backward()
    assert calls == [("forward", False), ("forward", True)] + [("backward", False)] * 2


@pytest.mark.parametrize(
    ("backward", "fault"),
    [(lambda *given: -choice.EAGER.backward(*given), "differs"), (lambda *_: 1 / 0, "failed")],
)
def test_a_faulty_kernel_warns_once_and_falls_back(device, monkeypatch, backward, fault):
    monkeypatch.setattr(choice, "load", lambda: choice.EAGER._replace(backward=backward))
    with pytest.warns(RobfastWarning, match=fault) as caught:
        network, fused, images = build(residual, device)
    assert len(caught) == 1
    assert_same_passes(network, fused, images)
