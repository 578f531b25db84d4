"""Runs the GPU check's parts on the emulated device, in this process, and prints their statuses.

    python -m tests.rehearsal [PART ...] [pytest's options]

Networks and AutoAttack's budgets are cut down, and the CPU's kernels stand in for Triton's.
"""

import json
import runpy
import sys
from functools import partial
from itertools import takewhile

import pyautoattack
import pytest
import torch

from benchmarks import families, networks
from robfast.cli import diagnostics
from robfast.kernels import dispatch
from robfast.kernels.activation import choice
from robfast.tuning import tuner
from scripts.gpu_check import PARTS, WORKERS
from tests import pretend_cuda as pretend

IMAGES = 2


def tiny(name, side=16, **options):
    return partial(networks.from_timm, name, num_classes=10, **options), side


def tiny_wide_resnet():
    nn = torch.nn
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(nn.Conv2d(3, 4, 3), networks.WideBlock(4, 8, 2), *head)


TINY_FAMILIES = {
    "WRN": (tiny_wide_resnet, 16),
    "ConvNeXt": tiny("convnext_tiny", 32, depths=(1, 0, 0, 0), dims=(8, 8, 8, 8)),
    "ViT": tiny("vit_small_patch16_224", img_size=16, patch_size=8, embed_dim=12, depth=1),
    "Swin": tiny(
        "swin_tiny_patch4_window7_224",
        img_size=16,
        window_size=2,
        embed_dim=8,
        depths=(2,),
        num_heads=(2,),
    ),
}


class BriefAutoAttack(pyautoattack.AutoAttack):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.attacks_to_run = ["apgd-ce", "square"]
        self.apgd.n_iter = 3
        self.square.n_queries = 3


def install_device():
    pretend.install()
    step = pretend.as_kernel("step", dispatch.cpp_step)
    dispatch.load = lambda name, load=dispatch.load: step if name == "triton" else load(name)
    kernels = choice.Kernels(*(pretend.as_kernel("activation", f) for f in choice.EAGER))
    choice.load = lambda: kernels


def cut_down():
    diagnostics.SHAPES = [(4, 100)]
    diagnostics.GRAPHED_STEPS = 20
    tuner.FEWEST_TUNED_PASSES = 0
    families.FAMILIES = TINY_FAMILIES
    families.in_new_process = lambda work, *arguments: work(*arguments)
    pyautoattack.AutoAttack = BriefAutoAttack


def status_of(part, pytest_options):
    _, module, *arguments = part.arguments
    if module == "pytest":
        in_one_process = [word for word in arguments if word not in WORKERS]
        return int(pytest.main([*in_one_process, *pytest_options]))
    try:
        if module == families.__name__:
            sys.argv = [module, f"--images={IMAGES}"]
            families.main()
        else:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main():
    names = list(takewhile(PARTS.__contains__, sys.argv[1:]))
    pytest_options = sys.argv[1 + len(names) :]
    install_device()
    cut_down()
    statuses = {}
    for name in names or PARTS:
        pretend.counts.reset()
        statuses[name] = status_of(PARTS[name], pytest_options)
        print(f"{name} replayed {pretend.counts.replays} graphs")
    print(json.dumps(statuses))


if __name__ == "__main__":
    main()
