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


def largest_gains(slopes, room, norm, eps):
    """The most that `slopes · change` can be, found by sorting. Slopes and room have no sign."""
    if norm == "Linf":
        return (slopes * room.minimum(eps)).sum(-1)
    if norm == "L1":  # the steepest pixels go all the way
        slopes, order = slopes.sort(descending=True)
        room = room.gather(-1, order)
        return (slopes * (eps - room.cumsum(-1) + room).clamp(min=0).minimum(room)).sum(-1)
    # In L2, pixels move in proportion to their slopes, and those that reach their limit stay there.
    order = (room / slopes).nan_to_num(torch.inf).argsort()
    stopped, free = room.gather(-1, order) ** 2, slopes.gather(-1, order) ** 2
    left = (eps**2 - stopped.cumsum(-1) + stopped).clamp(min=0)
    factor = (left / free.flip(-1).cumsum(-1).flip(-1)).nan_to_num(0).amax(-1, keepdim=True).sqrt()
    return (slopes * room.minimum(factor * slopes)).sum(-1)


def problems(model, images, labels):
    """For each image: its margins to the classes, their slopes, and how far each pixel can go."""
    layer = model[1]
    weight = layer.weight.data.double()
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.data.double()
    for image, label in zip(images.flatten(1).double(), labels, strict=True):
        rivals, logits = torch.arange(len(weight)) != label, weight @ image + bias
        slopes = (weight - weight[label])[rivals]
        yield (
            logits[label] - logits[rivals],
            slopes.abs(),
            torch.where(slopes > 0, 1 - image, image),
        )


def exactly_robust(model, images, labels, eps, norm="Linf"):
    eps = torch.tensor(eps, dtype=torch.float64)
    each = problems(model, images, labels)
    return torch.stack([(largest_gains(*rest, norm, eps) <= m).all() for m, *rest in each])


def smallest_distances(model, images, labels, norm):
    margins, slopes, room = map(torch.stack, zip(*problems(model, images, labels), strict=True))
    low, high = torch.zeros_like(margins), torch.full_like(margins, slopes.shape[-1])
    for _ in range(45):
        middle = (low + high) / 2
        falls = largest_gains(slopes, room, norm, middle[..., None]) > margins
        low, high = low.where(falls, middle), middle.where(falls, high)
    return high.amin(1)
