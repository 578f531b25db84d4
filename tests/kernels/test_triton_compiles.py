import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles_with_wide_loads_and_no_spills(architecture):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(architecture)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = json.loads(output)
    assert len(kernels) == 7
    for kernel in kernels:
        assert kernel["STACK"] == kernel["LOCAL"] == kernel["fused"] == 0
        assert kernel["wide loads"] > 0
