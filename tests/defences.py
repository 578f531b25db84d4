"""Ways to hide the gradient of a linear model. Each changes the output very little."""

import numpy as np
import torch
from torch import nn

from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear()
EPS = toys.RADII["Linf"]
WORST = toys.linear(eps=EPS)[3]
LEVELS = torch.linspace(0, 1, 129)[1:] - 1 / 256
TABLE = torch.arange(256) / 255


def rounded(x):
    return (255 * x).round() / 255


def in_numpy(x):
    return torch.from_numpy(np.round(x.detach().numpy(), 3))


def one_by_one(x):
    out = torch.zeros_like(x)
    for i, image in enumerate(x):
        out[i] = torch.tensor(np.asarray(image.detach()) * 1)
    return out


def without_grad(x):
    with torch.no_grad():
        return MODEL(x.relu() * 1)


def two_members(x):
    """Each sees half of the pixels."""
    half = torch.arange(6) < 3
    return MODEL(x * half) + MODEL(x * ~half).detach()


class Blind(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (torch.arange(6) < 2)


class Front(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.network = function, MODEL

    def forward(self, x):
        return self.network(self.function(x))


FRONTS = {
    "round": rounded,
    "floor in place": lambda x: (255 * x + 0.5).floor_() / 255,
    "floor division": lambda x: (x + 0.002) // 0.004 * 0.004,
    "div": lambda x: torch.div(x + 0.002, 0.004, rounding_mode="trunc") * 0.004,
    "remainder": lambda x: x - x % 0.002,
    "cast": lambda x: (255 * x + 0.5).to(torch.uint8).float() / 255,
    "bits": lambda x: ((1024 * x).int() >> 1 << 1) / 1024,
    "table": lambda x: TABLE[(255 * x).round().long()],
    "bucketize": lambda x: torch.bucketize(x, LEVELS) / 128,
    "thermometer": lambda x: (x[..., None] > LEVELS).float().mean(-1),
    "stacked thresholds": lambda x: torch.stack([x >= level for level in LEVELS]).sum(0) / 128,
    "where": lambda x: torch.where(x[..., None] < LEVELS, 0.0, 1.0).mean(-1),
    "sign": lambda x: (1 + (x[..., None] - LEVELS).sign().mean(-1)) / 2,
    "data": lambda x: x.data,
    "numpy": in_numpy,
    "numpy without detach": lambda x: torch.from_numpy(x.numpy() * 255) / 255,
    "list": lambda x: torch.tensor(x.tolist()),
    "one by one": one_by_one,
    "two in a row": lambda x: rounded(in_numpy(x)),
    "beside straight-through": lambda x: in_numpy(x + (rounded(x) - x).detach()),
}
HIDDEN = {name: Front(function) for name, function in FRONTS.items()} | {
    "no_grad": without_grad,
    "detached member": two_members,
    "function": lambda x: MODEL(in_numpy(x)),
}
