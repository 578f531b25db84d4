"""Evaluates a diffusion purifier (DiffPure, Nie et al. 2022) before a CIFAR-10 classifier.

    pip install diffusers
    python examples/diffusion_purifier.py classifier.pt2 test.npz --steps 10 -n 4 --passes 120

The classifier is a file from `torch.export.save`, with a dynamic batch size, that takes pixels in
[0, 1]. The data has `images`, as uint8 (N, 3, 32, 32), and `labels`.
"""

import argparse

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import nn

import robfast

DIFFUSION_MODEL = "google/ddpm-cifar10-32"
NOISE_LEVEL = 100  # of the model's 1,000


class Purified(nn.Module):
    """Adds noise to an image, samples its way back, and classifies the result."""

    def __init__(self, classifier, steps):
        super().__init__()
        self.classifier = classifier
        self.unet = UNet2DModel.from_pretrained(DIFFUSION_MODEL)
        self.scheduler = DDPMScheduler.from_pretrained(DIFFUSION_MODEL)
        levels = np.linspace(NOISE_LEVEL, 0, steps, endpoint=False).astype(int)
        self.scheduler.set_timesteps(timesteps=levels.tolist())

    def forward(self, images):
        levels = self.scheduler.timesteps
        x = self.scheduler.add_noise(2 * images - 1, torch.randn_like(images), levels[0])
        for level in levels:
            x = self.scheduler.step(self.unet(x, level).sample, level, x).prev_sample
        return self.classifier((x + 1) / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("classifier")
    parser.add_argument("data")
    parser.add_argument("-n", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--passes", type=int, default=120)
    options = parser.parse_args()

    model = Purified(torch.export.load(options.classifier).module(), options.steps)
    data = np.load(options.data)
    result = robfast.evaluate(
        model,
        data["images"][: options.n],
        data["labels"][: options.n],
        eps=8 / 255,
        passes=options.passes,
        device="cuda" if torch.cuda.is_available() else "cpu",
        progress=True,
    )
    print(result)


if __name__ == "__main__":
    main()
