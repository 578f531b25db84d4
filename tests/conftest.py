import pytest

from robfast.tuning import tuner


@pytest.fixture(autouse=True)
def untimed(request, monkeypatch):
    """What `tune="auto"` picks depends on timings. Only tests that ask for it should."""
    if "testbed" not in request.fixturenames:
        monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", float("inf"))
