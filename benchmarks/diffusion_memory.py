"""The memory of one image's gradient through examples/diffusion_purifier.py, by the number of
steps: `python -m benchmarks.diffusion_memory`. It needs diffusers, and downloads the model."""

import runpy
from pathlib import Path

import torch
from torch import nn

import robfast
from benchmarks.tables import markdown

EXAMPLE = Path(__file__).parents[1] / "examples" / "diffusion_purifier.py"
STEPS = 2, 10


def main():
    example = runpy.run_path(str(EXAMPLE))
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))
    images = torch.rand(2, 3, 32, 32)
    rows = {}
    for steps in STEPS:
        model = example["Purified"](classifier, steps)
        (cost,) = robfast.profile(model, images, batch_sizes=[1], repeats=2).costs
        rows[f"{steps} steps"] = {"peak MB": round(cost.peak_bytes / 1e6)}
    print(markdown(rows))


if __name__ == "__main__":
    main()
