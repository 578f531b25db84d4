"""Other people's attacks, and their published figures on the test bed."""

import contextlib
import io
import sys
import time
from importlib import import_module

import pytest
import torch

BATCH = 250
CASES = ("cifar-cnn-mix", "cifar-cnn-adv", "cifar-resnet4b", "cifar-sigmoid", "mnist-cnn-adv")
SOLVED = "mnist-certified"  # a MILP solver gave its exact count
RESNETS = ("cifar-resnet20", "cifar100-resnet20")

# Robust count, then forward and backward passes per image, of each attack's authors' code with
# seed 0, in the order of CASES. The test bed's README gives the method, and its peers.json the
# figures for CR and AutoAttack.
AUTHORS = {
    "acg": [(162, 91, 86), (220, 86, 80), (199, 124, 118), (497, 122, 116), (735, 180, 172)],
    "apgd-ce": [(153, 73, 69), (227, 61, 58), (205, 83, 77), (508, 70, 65), (739, 101, 97)],
    "apgd-t": [(129, 185, 179), (176, 213, 207), (194, 403, 393), (494, 474, 465), (725, 700, 689)],
}


def seconds(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def authors_cr(folder, model, images, labels, eps):
    """The seconds that the CR authors' code takes."""
    sys.path.append(str(folder))
    attack = import_module("attacks").CRAttack(model, eps=eps)
    with contextlib.redirect_stdout(io.StringIO()):
        return seconds(lambda: attack.run_standard_evaluation(images, labels, bs=BATCH))


def autoattack(model, images, labels, eps, batches):
    """The seconds that pyautoattack takes, scaled up from the first so many batches of images."""
    device, n = next(model.parameters()).device, min(batches * BATCH, len(images))
    attack = pytest.importorskip("pyautoattack").AutoAttack(model, eps=eps, seed=0, device=device)
    taken = seconds(
        lambda: attack.run_standard_evaluation(images[:n], labels[:n], batch_size=BATCH)
    )
    return taken * len(images) / n
