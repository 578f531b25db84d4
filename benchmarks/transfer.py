"""Transfer attacks: `python -m benchmarks.transfer pairs --testbed DIR`, or `… imagenet`."""

import argparse
import json
import runpy
from functools import partial
from pathlib import Path

import torch
from matplotlib.cbook import get_sample_data
from torch import nn
from torchvision.io import decode_image
from torchvision.transforms.functional import five_crop, resize

import robfast
from benchmarks.tables import markdown
from robfast.catalog.recipe import ModelRecipe

IMAGES = 300
IMAGENET_MODELS = "resnet18.a1_in1k", "resnet50.a1_in1k"
IMAGENET_EPS = 4 / 255


class Counted(nn.Module):
    """Counts every image that goes through the model, forward or backward."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.passes = 0

    def count(self, rows):
        self.passes += len(rows)

    def forward(self, images):
        outputs = self.model(images)
        self.count(images)
        if outputs.requires_grad:
            outputs.register_hook(self.count)
        return outputs


def transferred(model, surrogates, images, labels, eps, seed=0):
    """The images left right, and the passes per image through all the models."""
    target, *sources = counted = [Counted(one) for one in (model, *surrogates)]
    result = robfast.evaluate(
        target, images, labels, eps, seed=seed, access="none", surrogate=sources
    )
    return int(result.robust.sum()), sum(one.passes for one in counted) / len(images)


def pair_rows(folder, seed):
    testbed = runpy.run_path(str(folder / "testbed.py"))
    _, images, labels, eps = testbed["load"]("cifar-resnet20")
    rows = {}
    for pair, peers in json.loads((folder / "figures.json").read_text())["transfer"].items():
        sources, target = pair.split(">")
        surrogates = [testbed["model"](name) for name in sources.split("+")]
        job = testbed["model"](target), surrogates, images[:IMAGES], labels[:IMAGES], eps
        right, passes = transferred(*job, seed)
        rows[pair] = {"right": right, "best peer": peers["best_peer"], "passes": passes}
    totals = {key: sum(row[key] for row in rows.values()) for key in ("right", "best peer")}
    totals["passes"] = sum(row["passes"] for row in rows.values()) / len(rows)
    return [*rows.items(), ("all", totals)]


def crops():
    """The corners and the centre of six photographs from scikit-image and matplotlib."""
    from skimage import data

    arrays = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    arrays.append(data.stereo_motorcycle()[0])
    photographs = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
    photographs.append(decode_image(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    parts = [part for photo in photographs for part in five_crop(resize(photo, [300]), [224])]
    return torch.stack(parts) / 255


def imagenet_rows():
    import torchattacks

    peers = {
        "MIFGSM": partial(torchattacks.MIFGSM, steps=10),
        "TIFGSM": partial(torchattacks.TIFGSM, steps=10, decay=1.0),
        "DIFGSM with momentum": partial(torchattacks.DIFGSM, steps=20, decay=1.0),
    }
    images = crops()
    surrogate, model = (ModelRecipe(f"timm:{name}").load().eval() for name in IMAGENET_MODELS)
    with torch.no_grad():
        labels = model(images).argmax(1)
    right, passes = transferred(model, [surrogate], images, labels, IMAGENET_EPS)
    row = {"clean": len(images), "right": right, "passes": passes}
    for name, peer in peers.items():
        torch.manual_seed(0)
        attack = peer(surrogate, eps=IMAGENET_EPS, alpha=IMAGENET_EPS / 4)
        points = torch.cat(list(map(attack, images.split(5), labels.split(5))))
        with torch.no_grad():
            row[name] = int((model(points).argmax(1) == labels).sum())
    return [(">".join(IMAGENET_MODELS), row)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pairs", "imagenet"])
    parser.add_argument("--testbed", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.part == "imagenet":
        rows = imagenet_rows()
    elif arguments.testbed:
        rows = pair_rows(arguments.testbed, arguments.seed)
    else:
        parser.error("the pairs need --testbed")
    print(markdown(dict(rows)))


if __name__ == "__main__":
    main()
