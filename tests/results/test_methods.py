"""The methods paragraph says what ran."""

import pytest
import torch
from msgspec import structs
from torch import nn

import robfast
from robfast.core.record import Note
from robfast.results.methods import methods_of
from tests.store.stored_jobs import IMAGES, LABELS, RADII, model_of

MODEL = model_of("race")


def run(model=MODEL, eps=0.02, attack="race", **options):
    return robfast.evaluate(model, IMAGES, LABELS, eps, attack, tune="off", device="cpu", **options)


def test_a_plain_run_claims_nothing_more():
    result = run()
    for word in ("Square", "mask", "BPDA", "faster copy", "TF32", "softened", "levels"):
        assert word not in result.methods()
    assert "Wilson" in result.methods()
    assert "Wilson" not in methods_of([result._store]).text()


@pytest.mark.parametrize("attack", ["race", "fgsm,fab"])
@pytest.mark.usefixtures("without_fitted_proxies")
def test_square_is_named_where_it_did_the_work(attack):
    def outside(x):  # only a search can raise every pixel far enough
        lead = 0.4 - x.detach().flatten(1).numpy().mean(1, keepdims=True)
        return torch.from_numpy(lead) * torch.tensor([1.0, -1.0])

    images, labels = torch.full((2, 3, 4, 4), 0.32), torch.zeros(2, dtype=torch.long)
    text = robfast.evaluate(outside, images, labels, 0.1, attack).methods()
    assert "rested on Square Attack (Andriushchenko" in text
    assert "FAB" not in text
    assert "gradient ascent" not in text


def test_square_is_named_as_the_fallback_for_some_images():
    result = run()
    result._store.records[1].notes.add(Note.MISLEADING_GRADIENT)
    assert "On 1 of the images the gradients were missing or misleading" in result.methods()


def test_attacks_that_never_ran_are_left_out():
    attacks = [robfast.PGD(), robfast.Square(queries=5)]
    assert "Square" not in run(eps=0.3, attack=attacks).methods()
    assert "Square" in run(eps=0.001, attack=attacks).methods()
    assert "no attack ran" in run(eps=0, attack=attacks).methods()


def test_a_mask_radii_and_levels_are_described():
    assert "only 50.0% of an image's elements" in run(eps=RADII).methods()
    text = run(eps=RADII + 0.01, levels=256).methods()
    assert "own radius, from 0.01 to 0.05" in text
    assert "256 evenly spaced levels" in text


def test_bridges_and_the_queries_after_them_are_described():
    text = run(lambda x: MODEL((x * 255).round() / 255)).methods()
    assert "(round) were approximated backward" in text
    assert "then got queries" in text


def test_tuning_is_described():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 5)).eval()
    result = robfast.evaluate(model, IMAGES, model(IMAGES).argmax(1), 0.01, tune="off")
    assert "softened the slopes" in result.methods()
    result._store.facts = [structs.replace(result._store.latest, tuning="frozen+bf16", tf32=True)]
    assert "reduced precision (bfloat16)" in result.methods()
    assert "TF32" in result.methods()
