"""L0, patches, labels only and tasks: `python -m benchmarks.threats --testbed DIR [PART …]`."""

import argparse
import json
import runpy
from pathlib import Path

import torch
from matplotlib.cbook import get_sample_data
from torchvision.io import decode_image
from torchvision.transforms import RandomResizedCrop

import robfast
from benchmarks.tables import markdown

IMAGES = 200
SEEDS = {"L0": 1, "patch": 3}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def passes(result):
    """Without the first sample, which bears the job's own passes."""
    return float((result.forwards + result.backwards)[1:].double().mean())


def cases(load, figures):
    for key, peers in figures.items():
        case, _, size = key.partition(":")
        model, images, labels, eps = load(case)
        *_, together = peers.values()
        yield case, int(size), (model, images[:IMAGES], labels[:IMAGES]), eps, together


def sparse_rows(load, figures):
    for norm, seeds in SEEDS.items():
        for case, size, job, _, peers in cases(load, figures[norm]):
            results = [robfast.evaluate(*job, size, norm=norm, seed=seed) for seed in range(seeds)]
            row = {"robust": ", ".join(str(int(result.robust.sum())) for result in results)}
            row |= {"all peers": peers["robust"], "passes": sum(map(passes, results)) / seeds}
            row |= {"their passes": peers["passes"]}
            yield f"{case}, {norm} {size}", row


def label_rows(load, figures):
    for case, queries, job, eps, rays in cases(load, figures["labels"]):
        result = robfast.evaluate(*job, eps, access="labels", queries=queries)
        row = {"robust": int(result.robust.sum()), "RayS, its authors' code": rays["robust"]}
        yield f"{case}, {queries:,} queries", row


def segmentation_rows(load, figures):
    for case, peers in figures["segmentation"].items():
        model, *data = load(case)
        for scale in (1, 100):
            scaled = model if scale == 1 else lambda x, model=model: 100 * model(x)
            result = robfast.evaluate(scaled, *data, task="segmentation")
            row = {"right pixels": f"{result.metrics['pixel_accuracy'].attacked:.1%}"}
            row |= {"passes": passes(result), "SEA": f"{peers['sea']:.1%}"}
            yield f"{case}, logits × {scale}", row


def embedding_rows(*_, count=4, size=112):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    photo = decode_image(get_sample_data("grace_hopper.jpg", asfileobj=False))
    torch.manual_seed(1)  # the constants were chosen on the crops of seed 0
    crop = RandomResizedCrop(size, scale=(0.1, 1))
    images = torch.stack([crop(photo) for _ in range(count)]) / 255
    for levels in (1, 2, 4, 8):
        row = {}
        for name, attack in {"race": robfast.Race(), "APGD, 100 steps": robfast.APGD()}.items():
            result = robfast.evaluate(
                model, images, None, levels / 255, attack, task="embedding", tune="off", **IMAGENET
            )
            row[name] = f"{result.metrics['cosine'].attacked:.4f} ({passes(result):.0f})"
        yield f"{levels}/255", row


PARTS = {
    "sparse": sparse_rows,
    "labels": label_rows,
    "segmentation": segmentation_rows,
    "embedding": embedding_rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--testbed", type=Path, required=True)
    options = parser.parse_args()
    load = runpy.run_path(options.testbed / "testbed.py")["load"]
    figures = json.loads((options.testbed / "figures.json").read_text())
    for part in options.parts:
        print(f"## {part}\n\n{markdown(dict(PARTS[part](load, figures)))}\n", flush=True)


if __name__ == "__main__":
    main()
