"""Compiles the fused activation without a GPU, and prints its resources as JSON.

A process of its own, since the tests' process has Triton's interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.activation.triton_activation import OPTIONS
from robfast.kernels.activation.triton_kernels import backward_kernel, forward_kernel

HARD = dict.fromkeys(["widths", "scales"])
BARE = HARD | dict.fromkeys(["bias", "residual", "scale", "of_total"])
VARIANTS = [
    ("fp16", Activation("ramp", 0.0), {"inner": 1}),
    ("fp32", Activation("ramp", 0.0, 6.0, 0.1, True), {}),
    ("fp16", Activation("ramp", 0.0), BARE),
    ("bf16", Activation("silu"), HARD | {"inner": 1}),
    ("fp32", Activation("gelu"), HARD),
    ("fp16", Activation("gelu_tanh"), BARE),
]


def resources(architecture, function, dtype, activation, fixed):
    names = function.arg_names
    fixed = fixed | {name.upper(): value for name, value in activation._asdict().items()}
    constants = {name: fixed[name] for name in names if name in fixed}
    types = dict.fromkeys(["length", "channels", "inner"], "i32") | dict.fromkeys(HARD, "*fp32")
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, f"*{dtype}") for name in names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if n not in constants}
    source = ASTSource(function, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return figures | {"wide loads": kernel.asm["ptx"].count("ld.global.v4")}


if __name__ == "__main__":
    cases = [(kernel, *v) for v in VARIANTS for kernel in (forward_kernel, backward_kernel)]
    print(json.dumps([resources(int(sys.argv[1]), *case) for case in cases]))
