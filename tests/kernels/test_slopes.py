"""The C++ soft slopes against the eager ones, and those against autograd."""

import pytest
import torch
from torch.nn.functional import max_pool2d

from robfast.kernels.activation import slopes
from robfast.kernels.activation.slopes import Spread, Window

LAYOUTS = torch.contiguous_format, torch.channels_last


def case(shape):
    torch.manual_seed(0)
    scales = torch.rand(shape[1]).index_fill(0, torch.tensor(1), 0)
    return 3 * torch.randn(shape), Spread(torch.tensor([0, 0.01, 0.7]), scales)


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, :, ::2, 1:],
        lambda x: x[:, :, 0],
        lambda x: x[:, :, 0, 0],
        lambda x: x[:, :, :1, :1].contiguous(),
    ],
)
def test_the_sigmoid_slope(arrange, is_closed):
    x, spread = case((3, 21, 5, 7))
    x = arrange(x.masked_fill(x.abs() < 0.3, 0))
    ours = slopes.sigmoid_slope(x, spread, is_closed)
    theirs = slopes.eager_sigmoid_slope(x, spread, is_closed)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    for slope in (ours, theirs):
        assert torch.equal(slope[0], (x[0] >= 0 if is_closed else x[0] > 0).float())
    formula = (x[2, 2] / (0.7 * spread.scales[2])).sigmoid()
    torch.testing.assert_close(theirs[2, 2], formula)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        Window((2, 2), (2, 2), (0, 0)),
        Window((3, 3), (2, 2), (1, 1)),
        Window((3, 2), (1, 3), (0, 1)),
    ],
)
def test_a_poolings_shares(window, ceil_mode, layout):
    x, spread = case((3, 11, 7, 8))
    x = x.contiguous(memory_format=layout).requires_grad_()
    y = max_pool2d(x, *window, ceil_mode=ceil_mode)
    gradient = torch.randn_like(y)
    (true,) = torch.autograd.grad(y, x, gradient)
    ours = slopes.shared_gradient(x.detach(), gradient, spread, window)
    theirs = slopes.eager_shared_gradient(x.detach(), gradient, spread, window)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours[0], true[0])
    torch.testing.assert_close(ours.sum((2, 3)), gradient.sum((2, 3)), atol=1e-4, rtol=0)
    assert ours[2].count_nonzero() > 1.2 * true[2].count_nonzero()
