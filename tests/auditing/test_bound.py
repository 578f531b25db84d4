"""The bound holds as often as it says, wherever the misses are."""

import numpy as np
import pytest
from scipy.stats import hypergeom

from robfast.auditing.bound import drawn, most_breakable, most_lost, sample_for_width

SURVIVORS = 200  # numbered from the closest to the furthest
SAMPLED = 30
RUNS = 1000


@pytest.fixture(scope="module")
def samples():
    return np.array([drawn(range(SURVIVORS), SAMPLED, f"seed {run}") for run in range(RUNS)])


@pytest.mark.parametrize("misses", [3, 22, 60])
@pytest.mark.parametrize("place", ["closest", "furthest", "anywhere"])
def test_the_bound_holds_in_95_of_100_runs(samples, misses, place):
    order = {
        "closest": np.arange(SURVIVORS),
        "furthest": np.arange(SURVIVORS)[::-1],
        "anywhere": np.random.default_rng(0).permutation(SURVIVORS),
    }[place]
    broken = np.isin(samples, order[:misses]).sum(1)
    bounds = np.array([most_breakable(count, SAMPLED, SURVIVORS) for count in range(SAMPLED + 1)])
    assert (bounds[broken] >= misses).mean() >= 0.95


def test_it_is_the_tightest_that_holds_for_every_number_of_misses():
    for broken in range(SAMPLED):
        bound = most_breakable(broken, SAMPLED, SURVIVORS)
        assert hypergeom.cdf(broken, SURVIVORS, bound, SAMPLED) >= 0.05
        assert hypergeom.cdf(broken, SURVIVORS, bound + 1, SAMPLED) < 0.05


@pytest.mark.parametrize("losers", [22, 200])
def test_a_random_models_bound_holds_too(samples, losers):
    losses = np.zeros(SURVIVORS)
    losses[:losers] = np.random.default_rng(0).uniform(0.5, 1, losers)
    bounds = np.array([most_lost(lost, SAMPLED, SURVIVORS) for lost in losses[samples].sum(1)])
    assert (bounds >= losses.sum()).mean() >= 0.95


def test_a_sample_of_everything_is_exact():
    assert most_breakable(3, 40, 40) == 3
    assert most_lost(2.5, 40, 40) == 2.5
    assert most_lost(40, 40, 40) == 40


def test_the_sample_for_a_width_is_the_smallest_that_gives_it():
    size = sample_for_width(60, 6000, is_random=False)
    assert most_breakable(0, size, 6000) <= 60 < most_breakable(0, size - 1, 6000)
    assert most_lost(0, 300, 6000) == pytest.approx(6000 * (1 - 0.05 ** (1 / 300)))
