"""Adversarial training, for the bundled model and those that benchmarks and tests attack."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

BATCH = 128
Objective: TypeAlias = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


def ascend(
    loss: Callable[[Tensor], Tensor], images: Tensor, eps: float, steps: int, size: float
) -> Tensor:
    """Sign steps from a random start. `size` is in units of ε."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    x = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(low, high)
    for _ in range(steps):
        (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x)
        x = (x.detach() + size * eps * grad.sign()).clamp(low, high)
    return x


def pgd(steps: int, size: float | None = None) -> Objective:
    def objective(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        def loss(x: Tensor) -> Tensor:
            return cross_entropy(model(x), labels)

        return loss(ascend(loss, images, eps, steps, size or 2 / steps))

    return objective


fgsm = pgd(1, 1.25)  # Wong, Rice and Kolter, 2020


def trades(steps: int) -> Objective:
    """Zhang et al., 2019, with β = 1 as for their digits."""

    def objective(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        def divergence(x: Tensor, clean: Tensor) -> Tensor:
            return kl_div(model(x).log_softmax(1), clean, reduction="batchmean", log_target=True)

        clean = model(images).log_softmax(1)
        x = ascend(lambda x: divergence(x, clean.detach()), images, eps, steps, 2 / steps)
        return cross_entropy(clean, labels) + divergence(x, clean)

    return objective


def train(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, epochs: int, objective: Objective
) -> nn.Module:
    """The radius grows over the first third, or a large one collapses the model."""
    total = epochs * (len(images) // BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=total)
    torch.set_flush_denormal(True)  # dead units breed denormals, which slow a CPU severalfold
    model.train()
    for epoch in range(epochs):
        for rows in torch.split(torch.randperm(len(images)), BATCH)[: total // epochs]:
            radius = eps * min(1.0, 3 * (schedule.last_epoch + 1) / total)
            loss = objective(model, images[rows], labels[rows], radius)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}/{epochs}: loss {loss.item():.3f}", flush=True)
    torch.set_flush_denormal(False)
    return model.eval()
