"""Write the rugged model that the race's tests attack: `python -m scripts.train_rugged`.

It learns from Fashion-MNIST, whose credit and licence are in robfast/bundled/CREDITS.md.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from scripts import fashion
from scripts.training import fgsm, train

WEIGHTS = Path(__file__).parents[1] / "tests" / "attacks" / "rugged.safetensors"
EPS = 0.3


def network() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 5 * 5, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def main() -> None:
    torch.manual_seed(0)
    images, labels = fashion.read("train")
    model = train(network(), fashion.silhouettes(images), labels, EPS, epochs=8, objective=fgsm)
    save_file(model.state_dict(), WEIGHTS)


if __name__ == "__main__":
    main()
