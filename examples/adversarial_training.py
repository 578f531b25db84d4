"""Trains the bundled network against 5-step PGD on Fashion-MNIST, and evaluates it at each epoch.

    pip install ".[data]"
    python examples/adversarial_training.py

torchvision downloads the training set, unless --data names an .npz of uint8 `images` and `labels`.
"""

import argparse

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import robfast
from robfast import bundled
from robfast.bundled.network import small_resnet

EPS, BATCH = 0.1, 128
ATTACK = robfast.PGD(steps=5, relative_step=0.4)

parser = argparse.ArgumentParser()
parser.add_argument("--data")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--test-images", type=int, default=1000)
options = parser.parse_args()

if options.data:
    images, labels = (torch.tensor(np.load(options.data)[key]) for key in ("images", "labels"))
else:
    from torchvision.datasets import FashionMNIST

    training = FashionMNIST("data", download=True)
    images, labels = training.data[:, None], training.targets

torch.manual_seed(0)
torch.set_flush_denormal(True)  # dead units breed denormals, which slow a CPU severalfold
device = "cuda" if torch.cuda.is_available() else "cpu"
model, batches = small_resnet().to(device).train(), len(images) // BATCH
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, options.epochs * batches)
evaluator = robfast.Evaluator(*(part[: options.test_images] for part in bundled.data()), EPS)

for epoch in range(1, options.epochs + 1):
    for rows in torch.randperm(len(images)).split(BATCH)[:batches]:
        x, y = images[rows].to(device) / 255, labels[rows].to(device).long()
        # The radius grows over the first third of training.
        eps = EPS * min(1, 3 * (schedule.last_epoch + 1) / schedule.total_steps)
        loss = cross_entropy(model(robfast.perturb(model, x, y, eps, ATTACK)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    result = evaluator(model)
    print(f"epoch {epoch}: {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust")
