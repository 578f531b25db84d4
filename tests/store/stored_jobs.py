"""The jobs whose folders are kept in released/, as a release wrote them. Never rewrite one.

To add a job, name it here and call `write(name)` with the release that introduced it."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

import robfast
from robfast import tasks
from tests import toys

RELEASED = Path(__file__).with_name("released")
# A folder knows its weights and data by their bits, and seeded ones may differ between processors.
TENSORS = load_file(RELEASED / "job.safetensors")
IMAGES, LABELS = TENSORS["images"], TENSORS["labels"]
TARGET = (LABELS + 1) % 5
RADII = 0.04 * (torch.arange(48).view(3, 4, 4) % 2)


def lead(logits, labels):
    """Negative once the label's output no longer leads the mean output by a half."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.mean(1) - 0.5


# Written by 0.2, e75a28c.
JOBS = {
    "race": (robfast.evaluate, {"eps": 0.02}),
    "l2": (robfast.evaluate, {"eps": 0.05, "norm": "L2"}),
    "target": (robfast.evaluate, {"eps": 0.04, "target": TARGET}),
    "mask": (robfast.evaluate, {"eps": RADII}),
    "margin": (robfast.evaluate, {"eps": 0.02, "margin": lead}),
    "random": (robfast.evaluate, {"eps": 0.02, "attack": robfast.PGD(steps=3)}),
    "curve": (robfast.curve, {"effort": "fast"}),
    "unfinished-race": (robfast.evaluate, {"eps": 0.02}),
    "unfinished-pgd": (robfast.evaluate, {"eps": 0.02, "attack": "pgd"}),
    "unfinished-curve": (robfast.curve, {"effort": "fast"}),
}

# Written by 0.3, d0c498f. Each kind has a finished folder and an unfinished one.
KINDS = {
    "classifier": (robfast.evaluate, {"eps": 0.02}),
    "curve": (robfast.curve, {"effort": "fast"}),
    "random": (robfast.evaluate, {"eps": 0.02, "attack": robfast.PGD(steps=3)}),
    "segmentation": (robfast.evaluate, {"eps": 0.1, "task": "segmentation", "attack": "pgd"}),
    "multilabel": (robfast.evaluate, {"eps": 0.02, "task": "multilabel", "attack": "pgd"}),
    "regression": (
        robfast.evaluate,
        {"eps": 0.02, "task": tasks.Regression(tolerance=0.3), "attack": "pgd"},
    ),
    "embedding": (robfast.evaluate, {"eps": 0.02, "task": "embedding", "attack": "pgd"}),
    "l0": (robfast.evaluate, {"eps": 1, "norm": "L0", "effort": "fast"}),
    "patch": (robfast.evaluate, {"eps": 2, "norm": "patch", "effort": "fast"}),
    "scores": (robfast.evaluate, {"eps": 0.04, "access": "scores", "queries": 30}),
    "labels": (robfast.evaluate, {"eps": 0.1, "access": "labels", "queries": 30}),
}
JOBS |= {f"0.3-{kind}": job for kind, job in KINDS.items()}
JOBS |= {f"unfinished-0.3-{kind}": job for kind, job in KINDS.items()}
JOBS["0.3-two-workers"] = (robfast.evaluate, {"eps": 0.02})


def labels_of(name):
    """None where the model's own outputs serve."""
    if name.endswith("segmentation"):
        return IMAGES.argmax(1)
    return None if name.endswith(("multilabel", "regression", "embedding")) else LABELS


def model_of(name):
    if name.endswith("segmentation"):
        return torch.nn.LeakyReLU()  # each pixel's class is its brightest channel
    wavy = toys.wavy()[0]
    wavy.load_state_dict({key: TENSORS[key] for key in wavy.state_dict()})
    model = toys.RowByRow(wavy)
    if name.endswith("random"):
        model.register_forward_hook(lambda _, __, logits: logits + 0.2 * torch.randn_like(logits))
    return model


def run(name, model=None, **more):
    function, options = JOBS[name]
    model = model or model_of(name)
    return function(model, IMAGES, labels_of(name), tune="off", device="cpu", **options | more)


def figures(result):
    """What a user reads from a result, as JSON would return it."""
    own = ["distances"] if isinstance(result, robfast.Curve) else ["robust", "thin", "margin"]
    fields = ["clean", "forwards", "backwards", "adversarial", *own]
    if not isinstance(result, robfast.Curve) and result.summary()["clean_accuracy"] is None:
        fields = [field for field in fields if field not in ("clean", "robust")]
    found = {field: getattr(result, field).tolist() for field in fields}
    return json.loads(json.dumps(found | {"summary": result.summary()}))


def write(name, **more):
    """An unfinished job is interrupted shortly before its end."""
    out, model = RELEASED / name, model_of(name)
    if name.startswith("unfinished"):
        spare = 400 if name.endswith("random") else 10  # its passes vary with the batch size
        left = int(run(name).forwards.sum()) - spare

        def interrupt(_, inputs):
            nonlocal left
            if (left := left - len(inputs[0])) < 0:
                raise KeyboardInterrupt

        model.register_forward_pre_hook(interrupt)
        with suppress(KeyboardInterrupt):
            run(name, model, out=out, batch_size=1)
    else:
        run(name, out=out, **more)
        found = figures(robfast.load(out, IMAGES, labels_of(name)))
        (RELEASED / f"{name}.json").write_text(json.dumps(found) + "\n")
    (out / ".lock").unlink(missing_ok=True)
