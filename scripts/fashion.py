"""Fashion-MNIST from Debian's `dataset-fashion-mnist`."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(split: str) -> tuple[Tensor, Tensor]:
    """The uint8 images and the labels of the split "train" or "t10k"."""

    def body(name: str, header: int) -> Tensor:
        raw = gzip.decompress((FOLDER / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    return body("images-idx3", 16).view(-1, 1, 28, 28), body("labels-idx1", 8).long()


def silhouettes(images: Tensor) -> Tensor:
    """Mostly black and white with grey edges, like MNIST: a model survives by thresholding."""
    return ((images.float() - 40) / 120).clamp(0, 1)
