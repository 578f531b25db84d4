"""The entry points on an emulated CUDA device, which has real values and counts each wait."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# These models move tensors between devices themselves, and wait for that.
MOVING = "moves its images", "on the CPU", "NumPy"


@pytest.mark.slow
def test_results_are_the_cpus_and_a_step_waits_once(request):
    if (module := request.config.getoption("--pretend-cuda")) is None:
        pytest.skip("needs an emulated device: pass --pretend-cuda=FILE")
    command = [sys.executable, Path(__file__).with_name("on_pretend_cuda.py"), module.resolve()]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "skipped" not in run.stderr
    outcomes = json.loads(run.stdout)
    for name, outcome in outcomes.items():
        assert "error" not in outcome, f"{name}: {outcome['error']}"
        found, expected = (torch.tensor(outcome[key]).float() for key in ("found", "expected"))
        assert torch.allclose(found, expected, atol=2e-3 if "graphs" in name else 1e-4), name
        if not any(words in name for words in MOVING):
            assert set(outcome["waits"]) <= {1}, (name, outcome["places"])
        if "graphs" in name:
            assert min(replays for _, replays in outcome["replays"]) > 0, name
    assert ["EXACT_GRADIENT", 2] in outcomes["curve with graphs"]["replays"]
    assert sum(outcomes["perturb"]["places"].values()) < 10  # fewer than its steps
