from dataclasses import replace

import pytest
import torch
from torch import nn

import robfast
from robfast import bundled
from robfast.profiling import Cost, Profile
from tests import toys


def test_a_row_per_setting_with_the_memory_of_its_activations(device):
    model = nn.Sequential(nn.Conv2d(1, 64, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 256, 2))
    options = {"batch_sizes": [2, 32], "tunings": ["off", "frozen"], "device": device}
    costs = robfast.profile(model, torch.rand(3, 1, 16, 16), **options).costs
    assert [cost[:2] for cost in costs] == [("off", 2), ("off", 32), ("frozen", 2), ("frozen", 32)]
    assert all(cost.forward > 0 and 0 < cost.step_share < 1 for cost in costs)
    assert 2 <= costs[3].peak_bytes / (32 * 64 * 256 * 4) <= 8
    assert model.training


def test_a_setting_that_fails_is_skipped():
    found = robfast.profile(
        lambda x: 2 * x, torch.rand(2, 5), batch_sizes=[2], tunings=["off", "frozen"]
    )
    assert (len(found.costs), len(found.skipped)) == (1, 1)


def test_peers_are_predicted_untuned_and_the_race_tuned():
    costs = [Cost("off", 8, 1, 0, 3, 0, 0, 0), Cost("frozen", 8, 0.5, 0, 1, 0, 0, 0)]
    race = (120 + 240) + 10 * (1.5 + 2.25 + 15)
    expected = {"autoattack": 10 * (4000 + 3900), "cr": 10 * (40 + 195), "race": race}
    assert Profile("cpu", 1, costs, []).predict(10) == pytest.approx(expected)


def test_the_race_pays_for_its_step_and_its_last_small_batches():
    def race(*costs):
        return Profile("cpu", 1, list(costs), []).predict(1000)["race"]

    full = Cost("off", 64, 1, 0, 2, 0, 0, 0)
    assert race(full._replace(step_share=0.2)) - race(full) == pytest.approx(1000 * 15 * 0.5)
    assert race(full, Cost("off", 1, 4, 0, 9, 0, 0, 0)) - race(full) == pytest.approx(100 * 7)


def test_the_prediction_follows_the_passes_of_a_real_job():
    """Where a pass's time is its count: a second forward, and another backward."""
    images, labels = (part[:100] for part in bundled.data())
    result = robfast.evaluate(bundled.model(), images, labels, bundled.EPS)
    predicted = Profile("cpu", 1, [Cost("off", 8, 1, 0, 2, 0, 0, 0)], []).predict(100)["race"]
    assert 1 / 1.5 < predicted / int(result.forwards.sum() + result.backwards.sum()) < 1.5


def test_a_random_model_is_predicted_with_the_passes_that_it_takes():
    network, images, labels, _ = toys.linear(16, classes=6)

    def noisy(x):
        return network(x + 0.1 * torch.randn_like(x))

    found = robfast.profile(noisy, images, batch_sizes=[4], repeats=2)
    one_second_a_pass = found.costs[0]._replace(forward=1, gradient=2, step_share=0)
    predicted = replace(found, costs=[one_second_a_pass]).predict(len(images))["race"]
    result = robfast.evaluate(noisy, images, labels, 0.03)
    assert predicted == pytest.approx(int((result.forwards + result.backwards).sum()), rel=0.25)
