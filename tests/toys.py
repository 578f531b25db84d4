"""Small seeded models and data."""

import torch
from torch import nn

CHECKS = 17  # forward passes of the checks on a plain model; the clean pass adds PLACES
MASKING_CHECK = 9  # before any attack that takes gradients, with one backward pass
CALIBRATION = 90  # and of the race's calibration, without piecewise-linear activations
PROXY_TRACE = 2  # the pass in which the race looks for proxies
RADII = {"Linf": 0.05, "L2": 0.25, "L1": 0.7}  # at which about half of `linear` falls


class Wavy(nn.Module):
    """Non-linear enough to make step sizes halve."""

    def __init__(self, length, classes, generator):
        super().__init__()
        self.first = nn.Parameter(torch.randn(length, 24, generator=generator) * 8 / length**0.5)
        self.second = nn.Parameter(torch.randn(24, classes, generator=generator) / 5)

    def forward(self, x):
        return (x.flatten(1) @ self.first).sin() @ self.second


class RowByRow(nn.Module):
    """Gives a row the same bits in any batch."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return torch.cat([self.model(row.clone()) for row in x.split(1)])


def pictures(n, shape, generator):
    """8-bit levels, with many black and white pixels, where the pixel range cuts the ball."""
    return torch.randint(-40, 296, (n, *shape), generator=generator).clamp(0, 255) / 255


def wavy(n=24, classes=5, shape=(3, 4, 4), device="cpu"):
    """A model, images, and the labels that it predicts."""
    generator = torch.Generator().manual_seed(0)
    images = pictures(n, shape, generator).to(device)
    model = Wavy(images[0].numel(), classes, generator).to(device)
    return model, images, model(images).argmax(1)


def linear(n=60, classes=4, eps=0.02, device="cpu"):
    """A linear model, images, labels, and the exact worst margin of each within eps."""
    generator = torch.Generator().manual_seed(1)
    images = pictures(n, (1, 6, 6), generator)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, classes, bias=False))
    model[1].weight.data = weight = torch.randn(classes, 36, generator=generator)
    weight -= weight.mean(1, keepdim=True)
    labels = model(images).argmax(1)
    slopes = (weight[labels][:, None] - weight).double()
    low, high = ((images.flatten(1).double() + d).clamp(0, 1)[:, None] for d in (-eps, eps))
    worst = torch.minimum(slopes * low, slopes * high).sum(2)
    worst = worst.scatter(1, labels[:, None], torch.inf).amin(1)
    return model.to(device), images, labels, worst
