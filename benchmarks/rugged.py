"""Rugged models of MNIST digits at ε = 0.3: three kinds of training, with and without pooling.

They learn from the test bed's first 8,000 digits, shifted by a pixel, and are attacked on the rest.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.held_out import cnn, trained
from scripts.training import fgsm, pgd, trades

EPS, TRAINING = 0.3, 8000


def strided():
    return cnn(nn.ReLU)


def pooled():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 1, 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, 1, 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


# name: architecture, epochs, objective. The race's constants were set on the first two alone.
RECIPES = {
    "fgsm-pooled": (pooled, 10, fgsm),
    "trades-strided": (strided, 6, trades(10)),
    "pgd-pooled": (pooled, 4, pgd(8)),
    "fgsm-strided": (strided, 12, fgsm),
    "pgd-strided": (strided, 6, pgd(10)),
    "trades-pooled": (pooled, 4, trades(8)),
}


def shifted(images, labels):
    shifts = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)
    return torch.cat([images.roll(shift, (2, 3)) for shift in shifts]), labels.repeat(len(shifts))


def load(name, testbed, n=300):
    torch.manual_seed(1)
    data = np.load(testbed / "data" / "mnist.npz")
    images, labels = torch.from_numpy(data["images"]) / 255, torch.from_numpy(data["labels"])
    build, *recipe = RECIPES[name]
    model = trained(
        name, build(), lambda: shifted(images[:TRAINING], labels[:TRAINING]), EPS, *recipe
    )
    return model, images[TRAINING:][:n], labels[TRAINING:][:n], EPS
