import pytest
import torch
from torch import nn

import robfast
from robfast.profiling import Cost, Profile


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
    expected = {"autoattack": 10 * (4000 + 3900), "cr": 10 * (40 + 195), "race": 10 * (2.5 + 10)}
    assert Profile("cpu", 1, costs, []).predict(10) == pytest.approx(expected)
