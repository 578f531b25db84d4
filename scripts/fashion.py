"""Fashion-MNIST from Debian's `dataset-fashion-mnist`, and adversarial training on it."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128


def read(split: str) -> tuple[Tensor, Tensor]:
    """The uint8 images and the labels of the split "train" or "t10k"."""

    def body(name: str, header: int) -> Tensor:
        raw = gzip.decompress((FOLDER / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    return body("images-idx3", 16).view(-1, 1, 28, 28), body("labels-idx1", 8).long()


def perturb(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int) -> Tensor:
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    x = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(low, high)
    for _ in range(steps):
        (grad,) = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), labels), x)
        x = (x.detach() + 2 * eps / steps * grad.sign()).clamp(low, high)
    return x


def train(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, epochs: int, steps: int
) -> nn.Module:
    """PGD training. The radius grows over the first third, or a large one collapses the model."""
    total = epochs * (len(images) // BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=total)
    torch.set_flush_denormal(True)  # dead units breed denormals, which slow a CPU severalfold
    model.train()
    for epoch in range(epochs):
        for rows in torch.split(torch.randperm(len(images)), BATCH)[: total // epochs]:
            radius = eps * min(1.0, 3 * (schedule.last_epoch + 1) / total)
            x = perturb(model, images[rows], labels[rows], radius, steps)
            loss = cross_entropy(model(x), labels[rows])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}/{epochs}: loss {loss.item():.3f}", flush=True)
    torch.set_flush_denormal(False)
    return model.eval()
