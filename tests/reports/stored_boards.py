"""The commands whose boards are kept in released/, as d0c498f wrote them. Never rewrite one.

A board names its models and data by absolute paths, so those are kept as PROJECT."""

import json
from pathlib import Path

import numpy as np

from robfast.data.corrupted import KINDS

RELEASED = Path(__file__).with_name("released")
PROJECT = "/PROJECT"

# A folder knows its weights and data by their bits, so nothing here is drawn at random.
MODELS = """
import torch
from torch import nn

def linear(step):
    layer = nn.Linear(6, 4, bias=False)
    layer.weight.data = (torch.arange(24).view(4, 6) * step % 11 - 5) / 8
    return nn.Sequential(nn.Flatten(), layer)

def first():
    return linear(3)

def second():
    return linear(7)
"""
SEARCH = "--effort fast --tune off --device cpu --no-images"
BOARDS = {
    "classes": f"leaderboard --data classes.npz --eps 0.1 {SEARCH}",
    "regression": f"leaderboard --data alone.npz --task regression --eps 0.1 {SEARCH}",
    "paper": f"paper --data classes.npz --threats Linf:0.1 --seeds 1 {SEARCH}",
    "corruptions": "leaderboard --norm corruptions --dataset cifar10 --data-dir . -n 8",
}
REPORTS = {
    "classes": "report.json",
    "regression": "report.json",
    "paper": "table.json",
    "corruptions": "corruptions.json",
}


def write_project(root):
    (root / "nets.py").write_text(MODELS)
    pixels = (np.arange(36).reshape(6, 3, 1, 2) ** 2 * 7 % 256).astype(np.uint8)
    images = pixels / np.float32(256)
    weights = (np.arange(24).reshape(4, 6) * 3 % 11 - 5) / 8
    labels = (images.reshape(6, 6) @ weights.T).argmax(1)
    np.savez(root / "classes.npz", images=images, labels=labels)
    np.savez(root / "alone.npz", images=images)
    folder = root / "CIFAR-10-C"
    folder.mkdir()
    np.save(folder / "labels.npy", np.arange(50_000) % 4)
    for number, kind in enumerate(KINDS):
        values = np.arange(300_000) ** 2 * (number + 3) % 251
        np.save(folder / f"{kind}.npy", values.astype(np.uint8).reshape(-1, 1, 2, 3))


def copy_board(source, target, old_root, new_root):
    for file in source.rglob("*.json*"):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(file.read_text().replace(str(old_root), str(new_root)))


def rows_of(board, name):
    content = json.loads((board / REPORTS[name]).read_text())
    return content.get("models") or content["cells"]
