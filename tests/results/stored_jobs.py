"""The jobs whose folders are kept in released/, as release e75a28c wrote them. Never rewrite one.

To add a job, name it here and call `write(name)` with the release that introduced it."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

import robfast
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


def model_of(name):
    wavy = toys.wavy()[0]
    wavy.load_state_dict({key: TENSORS[key] for key in wavy.state_dict()})
    model = toys.RowByRow(wavy)
    if name == "random":
        model.register_forward_hook(lambda _, __, logits: logits + 0.2 * torch.randn_like(logits))
    return model


def run(name, model=None, **more):
    function, options = JOBS[name]
    model = model or model_of(name)
    return function(model, IMAGES, LABELS, tune="off", device="cpu", **options, **more)


def figures(result):
    """What a user reads from a result, as JSON would return it."""
    own = ["distances"] if isinstance(result, robfast.Curve) else ["robust", "thin", "margin"]
    fields = ["clean", "forwards", "backwards", "adversarial", *own]
    found = {field: getattr(result, field).tolist() for field in fields}
    return json.loads(json.dumps(found | {"summary": result.summary()}))


def write(name):
    """An unfinished job is interrupted shortly before its end."""
    out, model = RELEASED / name, model_of(name)
    if name.startswith("unfinished"):
        left = int(run(name).forwards.sum()) - 10

        def interrupt(_, inputs):
            nonlocal left
            if (left := left - len(inputs[0])) < 0:
                raise KeyboardInterrupt

        model.register_forward_pre_hook(interrupt)
        with suppress(KeyboardInterrupt):
            run(name, model, out=out, batch_size=1)
    else:
        run(name, out=out)
        found = figures(robfast.load(out, IMAGES, LABELS))
        out.with_suffix(".json").write_text(json.dumps(found) + "\n")
    (out / ".lock").unlink(missing_ok=True)
