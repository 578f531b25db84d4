"""The usual architectures, with random weights: a pass costs the same whatever they are."""

import sys
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from torch import nn


class WideBlock(nn.Module):
    def __init__(self, width_in, width, stride):
        super().__init__()
        self.opening = nn.Sequential(nn.BatchNorm2d(width_in), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(width_in, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.skip = nn.Conv2d(width_in, width, 1, stride, bias=False) if width_in != width else None

    def forward(self, x):
        opened = self.opening(x)
        return self.branch(opened) + (self.skip(opened) if self.skip else x)


def wrn_28_10():
    layers, width_in = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)], 16
    for width, stride in ((160, 1), (320, 2), (640, 2)):
        layers += [
            WideBlock(width_in, width, stride),
            *(WideBlock(width, width, 1) for _ in range(3)),
        ]
        width_in = width
    head = nn.BatchNorm2d(640), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(640, 10)
    return nn.Sequential(*layers, *head)


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


def cifar_resnet_18():
    model = from_timm("resnet18", num_classes=10, zero_init_last=False)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


# name: architecture, image side, batch size on a CPU
NETWORKS = {
    "ResNet-18": (cifar_resnet_18, 32, 16),
    "WRN-28-10": (wrn_28_10, 32, 16),
    "ResNet-50": (lambda: from_timm("resnet50", zero_init_last=False), 224, 4),
    "ViT-S": (lambda: from_timm("vit_small_patch16_224"), 224, 4),
}


def ra_wide_resnet():
    # The two packages' own code is skipped: it imports much that no architecture needs.
    for name in ("robustbench", "robustbench.model_zoo"):
        sys.modules.setdefault(name, module_from_spec(find_spec(name)))
    from robustbench.model_zoo.architectures.robustarch_wide_resnet import get_model

    return get_model("ra_wrn70_16")


# Too large to time on a CPU.
COUNTED = {
    "ConvNeXt-B": (lambda: from_timm("convnext_base"), 224, 1),
    "ViT-B": (lambda: from_timm("vit_base_patch16_224"), 224, 1),
    "Swin-B": (lambda: from_timm("swin_base_patch4_window7_224"), 224, 1),
    "RaWideResNet-70-16": (ra_wide_resnet, 32, 1),
}


def load(name, n, device):
    """The model, with batch norm statistics that fit, and n random images."""
    build, side, _ = NETWORKS[name]
    torch.manual_seed(0)
    model, images = build().to(device), torch.rand(n, 3, side, side, device=device)
    torch.optim.swa_utils.update_bn([images[:16]], model)
    return model.eval(), images
