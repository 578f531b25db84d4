"""Models unlike the test bed's, trained on first use and kept in `.cache/`."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from robfast import bundled
from scripts import fashion
from scripts.training import pgd, train

CACHE = Path(__file__).parents[1] / ".cache"


def cnn(activation, width=28, classes=10):
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1),
        activation(),
        nn.Conv2d(16, 32, 4, 2, 1),
        activation(),
        nn.Flatten(),
        nn.Linear(32 * 7 * (width // 4), 128),
        activation(),
        nn.Linear(128, classes),
    )


class Transformer(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Conv2d(1, width, 7, 7)
        self.position = nn.Parameter(0.1 * torch.randn(16, width))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True, "dropout": 0.0}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 3, 2 * width, **options) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x):
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.position
        return self.head(self.layers(tokens).mean(1))


def grey(images, labels):
    return images / 255, labels


def silhouettes(images, labels):
    return fashion.silhouettes(images), labels


def pairs(images, labels):
    """Two garments side by side make 100 classes."""
    return torch.cat([images, images.roll(1, 0)], 3) / 255, 10 * labels + labels.roll(1, 0)


# name: architecture, data, radius, epochs, attack steps in training
RECIPES = {
    "rugged": (lambda: cnn(nn.ReLU), silhouettes, 0.3, 6, 10),
    "smooth": (lambda: cnn(nn.SiLU), grey, 0.1, 3, 4),
    "100-class": (lambda: cnn(nn.ReLU, 56, 100), pairs, 0.06, 3, 3),
    "transformer": (Transformer, grey, 0.06, 3, 3),
}


NAMES = ("bundled", *RECIPES, "imagenet")
QUICK = ("bundled", "smooth", "transformer")


def imagenet(n=16, size=128):
    """timm's ResNet-18 on crops of scikit-image's photographs, labelled by the model itself."""
    import timm
    from skimage import data
    from torchvision.transforms import Normalize, RandomResizedCrop

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = network.pretrained_cfg
    model = nn.Sequential(Normalize(config["mean"], config["std"]), network)
    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    crop = RandomResizedCrop(size, scale=(0.3, 1))
    images = (
        torch.stack([crop(torch.tensor(photos[i % 4]).permute(2, 0, 1)) for i in range(n)]) / 255
    )
    return model, images, model(images).argmax(1), 0.1 / 255


def trained(name, model, read, *recipe):
    if not (weights := CACHE / f"{name}.safetensors").exists():
        train(model.to(memory_format=torch.channels_last), *read(), *recipe)
        CACHE.mkdir(exist_ok=True)
        save_file(model.to(memory_format=torch.contiguous_format).state_dict(), weights)
    model.load_state_dict(load_file(weights))
    return model.eval()


def load(name, n=200):
    torch.manual_seed(1)
    if name == "imagenet":
        return imagenet()
    if name == "bundled":
        return bundled.model(), *(part[:n] for part in bundled.data()), bundled.EPS
    build, prepare, eps, epochs, steps = RECIPES[name]
    model = trained(name, build(), lambda: prepare(*fashion.read("train")), eps, epochs, pgd(steps))
    images, labels = prepare(*fashion.read("t10k"))
    return model, images[:n], labels[:n], eps
