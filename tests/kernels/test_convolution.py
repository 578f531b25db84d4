"""robfast's CPU convolutions against torch's in float64."""

import random

import pytest
import torch
from torch import nn

from robfast.kernels.cpu.layers import Convolution, PackedLinear, suits_convolution


def assert_matches(conv, x):
    assert suits_convolution(conv)
    ours = Convolution(conv)(x.requires_grad_())
    expected = conv.double()(x.double())
    slope = torch.randn_like(ours)
    gradients = [torch.autograd.grad(y, x, slope.to(y.dtype))[0] for y in (ours, expected)]
    for got, want in ((ours, expected), gradients):
        assert got.shape == want.shape
        assert (got - want).abs().max() <= 3e-5 * want.abs().max()


@pytest.mark.parametrize("seed", range(80))
def test_direct(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    size, channels = pick([1, 2, 3, 4, 5, 7]), pick([1, 3, 8, 17])
    conv = nn.Conv2d(
        channels, pick([1, 5, 16, 40]), size, pick([1, 2, 3, 4]), pick(range(size)), bias=seed % 2
    )
    x = torch.randn(pick([1, 3]), channels, size + pick(range(9)), size + pick(range(9)))
    assert_matches(conv, x.to(memory_format=pick([torch.channels_last, torch.contiguous_format])))


@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (3, 48, 7, 5), (2, 32, 32, 32), (101, 64, 4, 4)])
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_winograd(shape, padding):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], 80, 3, padding=padding if min(shape[2:]) > 2 else 1)
    assert Convolution(conv).forth.is_winograd
    assert_matches(conv, torch.randn(shape))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"dilation": 2},
        {"padding": "same"},
        {"padding_mode": "reflect"},
        {"stride": (1, 2)},
    ],
)
def test_other_convolutions_are_left_to_torch(options):
    assert not suits_convolution(nn.Conv2d(4, 4, 3, **options))


def test_the_wrong_number_of_channels_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        Convolution(nn.Conv2d(3, 8, 3))(torch.zeros(1, 4, 8, 8))


@pytest.mark.parametrize("shape", [(1, 300), (5, 7, 300), (2, 3, 5, 300)])
def test_a_packed_linear_layer(shape):
    torch.manual_seed(0)
    linear, x = nn.Linear(300, 250, bias=len(shape) > 2), torch.randn(shape, requires_grad=True)
    ours, theirs = (f(x.transpose(0, -2)) for f in (PackedLinear(linear), linear))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))
