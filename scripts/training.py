"""Adversarial training, for the bundled model and those that benchmarks and tests attack."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

import robfast

BATCH = 128
Objective: TypeAlias = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


def pgd(steps: int, size: float | None = None) -> Objective:
    attack = robfast.PGD(steps=steps, relative_step=size or 2 / steps)

    def objective(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        return cross_entropy(model(robfast.perturb(model, images, labels, eps, attack)), labels)

    return objective


fgsm = pgd(1, 1.25)  # Wong, Rice and Kolter, 2020


def trades(steps: int) -> Objective:
    """Zhang et al., 2019, with β = 1 as for their digits."""

    attack = robfast.PGD(steps=steps, relative_step=2 / steps)

    def divergence(logits: Tensor, labels: Tensor, clean: Tensor) -> Tensor:
        logs = logits.log_softmax(1), clean.log_softmax(1)
        return kl_div(*logs, reduction="none", log_target=True).sum(1)

    def objective(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        x, clean = (
            robfast.perturb(model, images, labels, eps, attack, loss=divergence),
            model(images),
        )
        return cross_entropy(clean, labels) + divergence(model(x), labels, clean).mean()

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
