"""Every attack's outputs, pinned. After a change that is meant to move them, change the attack's
revision and run this file with `pytest --repin`."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from robfast.attacks import BY_NAME
from robfast.attacks.fab import FAB, UntargetedFAB
from tests import toys

PINS = Path(__file__).with_name("pinned.json")
ATTACKS = {name: name for name in ("fgsm", "pgd", "apgd-ce", "apgd-t", "cr")} | {
    **{effort: robfast.Race(effort=effort) for effort in ("fast", "standard", "thorough")},
    "cr, paper": robfast.CR(form="paper", steps=60),
    "acg": robfast.ACG(steps=20, runs=2),
    "square": robfast.Square(queries=300),
    "rays": robfast.RayS(queries=100),
    "fab-t": FAB(steps=10, targets=2),
    "fab": UntargetedFAB(steps=5, runs=2),
    "cascade": [robfast.PGD(steps=1), robfast.Square(queries=20), FAB(steps=5, targets=1)],
}


class Kinked(nn.Module):
    """Works in float64, so that every CPU rounds its outputs to the same float32."""

    def __init__(self, generator):
        super().__init__()
        self.first, self.second = (
            torch.randint(-99, 100, shape, generator=generator).double() / 128
            for shape in ((48, 24), (24, 5))
        )

    def forward(self, x):
        return (((x.flatten(1).double() - 0.5) @ self.first).relu() @ self.second).float()


def outputs(attack):
    generator = torch.Generator().manual_seed(0)
    model, images = Kinked(generator), toys.pictures(24, (3, 4, 4), generator)
    labels = model(images).argmax(1)
    labels[5] = (labels[5] + 1) % 5
    result = robfast.evaluate(model, images, labels, 0.03, attack, seed=7, tune="off")
    weights = torch.randint(1, 100, (48,), generator=generator).double()
    return {
        "robust": result.robust.int().tolist(),
        "forwards": result.forwards.tolist(),
        "backwards": result.backwards.tolist(),
        "margin": result.margin.double().round(decimals=5).tolist(),
        "example": ((result.adversarial - images).flatten(1).double() @ weights)
        .round(decimals=4)
        .tolist(),
    }


@pytest.mark.parametrize("name", ATTACKS)
def test_outputs_are_as_pinned(name, request):
    pins, found = json.loads(PINS.read_text()), outputs(ATTACKS[name])
    if request.config.getoption("--repin"):
        lines = (f'"{key}": {json.dumps(pin)}' for key, pin in (pins | {name: found}).items())
        PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.skip("pinned anew")
    for field, values in found.items():
        assert values == pytest.approx(pins[name][field], abs=1e-3 if field == "example" else 1e-4)


def test_every_attack_is_pinned():
    assert BY_NAME.keys() - ATTACKS.keys() == {"race", "autoattack"}  # by effort, and by parts
