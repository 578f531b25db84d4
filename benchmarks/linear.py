"""Linear models whose classes have uneven norms, and their exact robust counts."""

import torch
from torch import nn

CLASSES = {"linear-100": 100, "linear-1000": 1000}
SAMPLES, LENGTH, EPS, SIGMA = 400, 768, 0.05, 0.5


def load(name):
    generator, classes = torch.Generator().manual_seed(0), CLASSES[name]
    norms = (SIGMA * torch.randn(classes, 1, generator=generator)).exp()
    layer = nn.Linear(LENGTH, classes)
    layer.weight.data = norms * torch.randn(classes, LENGTH, generator=generator)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model = nn.Sequential(nn.Flatten(), layer)
    # Each image leans towards one class, so that steep classes with low logits are its danger.
    leanings = layer.weight.data[torch.randint(classes, (SAMPLES,), generator=generator)].sign()
    noise = torch.rand(SAMPLES, LENGTH, generator=generator) - 0.5
    images = (0.5 + 0.3 * leanings + 0.2 * noise).view(-1, 3, 16, 16)
    return model, images, model(images).argmax(1), EPS


def exactly_robust(model, images, labels, eps):
    weight, bias = model[1].weight.data.double(), model[1].bias.data.double()
    robust = []
    for image, label in zip(images.flatten(1).double(), labels, strict=True):
        slopes = weight[label] - weight
        low, high = (slopes * (image + d).clamp(0, 1) for d in (-eps, eps))
        robust.append((torch.minimum(low, high).sum(1) + bias[label] - bias >= 0).all())
    return torch.stack(robust)
