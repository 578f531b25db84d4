"""Tiny networks of the families that lead RobustBench, for 32×32 images in five classes."""

import pytest
import torch
from torch import nn


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


class Logits(nn.Module):
    def __init__(self, family, **options):
        super().__init__()
        library = pytest.importorskip("transformers")
        config = getattr(library, f"{family}Config")(num_labels=5, image_size=32, **options)
        self.network = getattr(library, f"{family}ForImageClassification")(config)

    def forward(self, x):
        return self.network(x).logits


SWIN = {"embed_dim": 8, "depths": (4, 2), "num_heads": (1, 2), "window_size": 4}
VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
FAMILIES = {
    "timm ConvNeXt": lambda: from_timm(
        "convnext_atto", dims=(4, 8, 12, 16), depths=(1, 1, 3, 1), conv_mlp=False, ls_init_value=0.5
    ),
    "timm ViT": lambda: from_timm(
        "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=24, depth=3
    ),
    "timm Swin": lambda: from_timm("swin_tiny_patch4_window7_224", img_size=32, **SWIN),
    "transformers ConvNeXt": lambda: Logits(
        "ConvNext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 3]
    ),
    "transformers ViT": lambda: Logits("ViT", intermediate_size=32, **VIT),
    "transformers Swin": lambda: Logits("Swin", **SWIN),
}


class Ensemble(nn.Module):
    """Normalises the images, and adds a network's logits to those of a small ReLU network."""

    def __init__(self, network):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.49, 0.48, 0.45]))
        self.network = network
        self.small = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))

    def forward(self, x):
        x = (x - self.mean.view(3, 1, 1)) / 0.25
        return self.small(x) + self.network(x)


def ensemble(family, device):
    torch.manual_seed(0)
    return Ensemble(FAMILIES[family]()).to(device).eval(), torch.rand(6, 3, 32, 32, device=device)


def logits_and_gradient(model, images, *widths):
    images = images.clone().requires_grad_()
    logits = model(images, *widths)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), images)[0]
