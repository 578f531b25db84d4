"""Write the bundled model and its test images: `python -m scripts.train_bundled`."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from robfast.bundled.network import small_resnet
from scripts import fashion
from scripts.training import pgd, train

OUT = Path(__file__).parents[1] / "robfast" / "bundled"


def main() -> None:
    torch.manual_seed(0)
    images, labels = fashion.read("t10k")
    np.savez_compressed(OUT / "images.npz", images=images[:1000], labels=labels[:1000])
    images, labels = fashion.read("train")
    model = train(small_resnet(), images / 255, labels, eps=0.1, epochs=6, objective=pgd(5))
    save_file(model.state_dict(), OUT / "weights.safetensors")


if __name__ == "__main__":
    main()
