import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from robfast.kernels.activation import choice
from robfast.kernels.activation.eager_activation import Activation

pytest.importorskip("triton")

NCHW, NHWC = torch.contiguous_format, torch.channels_last
OPERANDS = ("bias", "residual", "scale", "shift", "spread")


@pytest.mark.parametrize(
    ("activation", "dtype", "layout", "operands"),
    [
        (Activation("ramp", 0.0), torch.float16, NHWC, "bias residual spread"),
        (Activation("ramp", 0.0), torch.float32, NCHW, "shift"),
        (Activation("ramp", 0.0, 2.0), torch.bfloat16, NCHW, " ".join(OPERANDS)),
        (Activation("ramp", 0.0, leak=0.1), torch.float32, NHWC, "scale shift spread"),
        (Activation("ramp", None, 1.0, is_closed=True), torch.float32, NCHW, "spread"),
        (Activation("ramp", -1.0, 1.0, is_closed=True), torch.float16, NHWC, ""),
        (Activation("silu"), torch.float16, NHWC, "residual scale shift"),
        (Activation("gelu"), torch.float32, NCHW, "bias residual scale shift"),
        (Activation("gelu_tanh"), torch.float32, NHWC, "shift"),
    ],
)
@pytest.mark.parametrize("shape", [choice.TRIAL_SHAPE, (2, 5, 3, 7)])
def test_triton_equals_eager(device, activation, dtype, layout, operands, shape):
    given = tuple(name in operands for name in OPERANDS)
    variant = choice.Variant(activation, dtype, layout, given)
    assert choice.agrees(choice.load(), device, variant, shape)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles_with_wide_loads_and_no_spills(architecture):
    script = Path(__file__).with_name("compile_activation_ahead.py")
    command = [sys.executable, script, str(architecture)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = json.loads(output)
    assert len(kernels) == 12
    for kernel in kernels:
        assert kernel["STACK"] == kernel["LOCAL"] == 0
        assert kernel["wide loads"] > 0
