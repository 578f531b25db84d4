from itertools import combinations

import pytest
import torch

from robfast.engine.diversity import diversity_index


def index(points, diameter):
    points = torch.as_tensor(points, dtype=torch.float64).view(len(points), -1)
    distances = (points[:, None] - points).norm(dim=2)
    return diversity_index(distances[None], torch.tensor([float(diameter)])).item()


@pytest.mark.parametrize(
    ("points", "diameter", "expected"),
    [
        ([0] * 10, 1, 0),  # complete from the start
        ([0] * 5 + [1] * 5, 1, 0),  # two cliques
        (torch.eye(10), 4, 2**0.5 / 4),  # no edge, and then all
        (torch.eye(10), 1, 1),  # further apart than the diameter
        ([0] * 9 + [1], 2, 0.1 / 2),  # one point has no neighbour for half the way
        ([0, 1, 2], 4, 2 / 4),  # a path has no triangle
        ([0, 0, 1, 2], 2, 1 - (0 + (1 + 1 + 1 / 3 + 0) / 4) / 2),  # a triangle with a tail, from 1
    ],
)
def test_cases_that_can_be_worked_by_hand(points, diameter, expected):
    assert index(points, diameter) == pytest.approx(expected)


def clustering(apart, threshold):
    total = 0
    for i, row in enumerate(apart):
        near = [j for j, distance in enumerate(row) if j != i and distance <= threshold]
        if pairs := list(combinations(near, 2)):
            total += sum(apart[a][b] <= threshold for a, b in pairs) / len(pairs)
    return total / len(apart)


@pytest.mark.parametrize("diameter", [0.7, 1.0, 3**0.5])
def test_a_brute_force_integral(diameter):
    points = torch.rand(10, 3, generator=torch.Generator().manual_seed(int(10 * diameter)))
    apart, count = torch.cdist(points, points).tolist(), 4000
    area = sum(clustering(apart, (i + 0.5) * diameter / count) for i in range(count)) / count
    assert index(points, diameter) == pytest.approx(1 - area, abs=5e-4)
