"""On torch 2.9, a pass under no_grad leaves detached weights in autocast's cache."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robfast
from robfast.compat import torchattacks

ATTACKS = {
    "perturb": lambda model, x, y: robfast.perturb(model, x, y, 0.03),
    "apgd": lambda model, x, y: robfast.perturb(model, x, y, 0.03, robfast.APGD(steps=2)),
    "clean outputs": lambda model, x, y: robfast.perturb(
        model, x, y, 0.03, loss=lambda out, _, clean: (out - clean).square().sum(1)
    ),
    "drop-in": lambda model, x, y: torchattacks.PGD(model, steps=2)(x, y),
}


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_a_training_step_under_autocast_reaches_every_weight(attack):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)),
        *(nn.Flatten(), nn.Linear(64, 4)),
    )
    images, labels = torch.rand(8, 3, 8, 8), torch.arange(8) % 4
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(attack(model, images, labels)), labels)
    loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
