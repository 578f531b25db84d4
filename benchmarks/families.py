"""Are the verdicts right on each family of networks, and how much faster is a cold call than
AutoAttack? It needs a GPU, but no test bed and no download.

    python -m benchmarks.families

Each network has random weights, and only adds its cost to the bundled model, whose logits decide.
So AutoAttack's own code runs once, on the bundled model, and is charged only for its passes, at
each network's speed in a bare loop. Exits with 1 if a verdict is wrong.
"""

import argparse
import sys
from functools import partial

import pyautoattack
import torch
from torch import nn

import robfast
from benchmarks import networks
from benchmarks.bare import in_new_process
from benchmarks.charged import pass_times
from benchmarks.peers import BATCH
from robfast import bundled
from robfast.core.record import Passes
from robfast.model.precision import NO_TF32

# name: architecture, image side
FAMILIES = {
    "WRN-28-10": (networks.wrn_28_10, 32),
    "ConvNeXt-T": (partial(networks.from_timm, "convnext_tiny", num_classes=10), 224),
    "ViT-S": (partial(networks.from_timm, "vit_small_patch16_224", num_classes=10), 224),
    "Swin-T": (partial(networks.from_timm, "swin_tiny_patch4_window7_224", num_classes=10), 224),
}
BALLAST_WEIGHT = 1e-4
SEED_NOISE = 0.002  # the share of images by which two seeds of an attack may differ


class WithBallast(nn.Module):
    def __init__(self, family):
        super().__init__()
        build, self.side = FAMILIES[family]
        self.decisive = bundled.model()
        self.ballast = build()

    def forward(self, images):
        enlarged = nn.functional.interpolate(images, self.side).repeat(1, 3, 1, 1)
        return self.decisive(images) + BALLAST_WEIGHT * self.ballast(enlarged)


def first_images(n):
    images, labels = bundled.data()
    return images[:n], labels[:n]


def is_correct(model, images, labels):
    with torch.no_grad(), NO_TF32.allowed():
        chosen = [model(batch.to("cuda")).argmax(1).cpu() for batch in images.split(BATCH)]
    return torch.cat(chosen) == labels


def autoattack_figures(n):
    """Its robust count and its passes on the bundled model."""
    model = bundled.model().to("cuda")
    images, labels = first_images(n)
    passes = Passes()

    def count(_module, _inputs, logits):
        passes.add(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda slopes: passes.add(0, len(slopes)))

    attack = pyautoattack.AutoAttack(model, eps=bundled.EPS, seed=0, device="cuda")
    with model.register_forward_hook(count):
        examples, _ = attack.run_standard_evaluation(
            images.to("cuda"), labels.to("cuda"), batch_size=n
        )
    return int(is_correct(model, examples, labels).sum()), passes


def false_examples(model, images, labels, result):
    """How many reported examples leave the ball or the pixel range, or do not fool the model."""
    examples = result.adversarial
    distances = (examples.double() - images).abs().flatten(1).amax(1)
    is_allowed = (distances <= bundled.EPS) & (examples == examples.clamp(0, 1)).flatten(1).all(1)
    # A thin success depends on the batch's rounding, and is reported as such.
    is_refuted = is_correct(model, examples, labels) & ~result.thin
    return int((~result.robust & (is_refuted | ~is_allowed)).sum())


def cold_call(family, n):
    torch.manual_seed(0)
    model = WithBallast(family).eval().to("cuda")
    images, labels = first_images(n)
    result = robfast.evaluate(model, images, labels, bundled.EPS)
    return {
        "tuning": result.tuning,
        "seconds": result.seconds,
        "robust": int(result.robust.sum()),
        "false": false_examples(model, images, labels, result),
        "bare": pass_times(model, images, [min(BATCH, n)]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000, help="at most 1,000")
    n = min(parser.parse_args().images, len(bundled.data()[0]))
    their_robust, passes = in_new_process(autoattack_figures, n)
    forwards, backwards = passes
    print(f"AutoAttack: {their_robust} of {n} robust, {forwards:,} + {backwards:,} passes")
    are_all_right = True
    for family in FAMILIES:
        ours = in_new_process(cold_call, family, n)
        is_right = not ours["false"] and ours["robust"] <= their_robust + SEED_NOISE * n
        are_all_right &= is_right
        ratio = ours["bare"].charge(forwards, backwards) / ours["seconds"]
        print(
            f"{family}: verdicts {'ok' if is_right else 'WRONG'} ({ours['robust']} robust, "
            f"{ours['false']} false examples); {ours['seconds']:.1f} s with {ours['tuning']}, "
            f"{ratio:.3g}× as fast as AutoAttack",
            flush=True,
        )
    sys.exit(not are_all_right)


if __name__ == "__main__":
    main()
