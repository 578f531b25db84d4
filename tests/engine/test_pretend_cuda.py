"""The entry points on an emulated CUDA device, which has real values and counts each wait."""

import json
import os
import subprocess
import sys

import pytest
import torch

# These models move tensors between devices themselves, and wait for that.
MOVING = "moves its images", "on the CPU", "NumPy", "that waits"


# Not marked slow, though it takes some seconds: no other quick test runs whole jobs on "cuda".
@pytest.mark.skipif(torch.__version__ < "2.14", reason="the emulator needs torch 2.14's internals")
def test_results_are_the_cpus_and_a_step_waits_once(request, device):
    if device.type == "cuda":
        pytest.skip("the other tests run on the real device")
    run = subprocess.run(
        [sys.executable, "-m", "tests.engine.on_pretend_cuda"],
        cwd=request.config.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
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
