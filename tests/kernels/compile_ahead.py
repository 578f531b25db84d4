"""Compiles the Triton step for an architecture without a GPU, and prints its resources as JSON.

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

from robfast.kernels.steps.triton_ball import ball_kernel
from robfast.kernels.steps.triton_boundary import boundary_kernel
from robfast.kernels.steps.triton_kernel import step_kernel
from robfast.kernels.steps.triton_step import OPTIONS, THRESHOLD_OPTIONS, geometry

POINTERS = {"state": "*fp32", "gradients": "*fp32", "table": "*i32"}


def resources(architecture, function, constants):
    pointers = POINTERS | dict.fromkeys(function.arg_names[3:5], "*fp32")
    # As a launch would type them: by the annotation, or else by a small value.
    numbers = {p.name: p.annotation_type or "i32" for p in function.params[5:7]}
    assert numbers == {"seed": "i64", "slots": "i32"}
    signature = pointers | numbers | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = ASTSource(function, signature, constants, aligned)
    options = OPTIONS if function is step_kernel else THRESHOLD_OPTIONS
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return figures | {"wide loads": ptx.count("ld.global.v4"), "fused": ptx.count("fma.rn")}


if __name__ == "__main__":
    variants = [(784, False), (3072, False), (150528, True), (150528, False)]
    kernels = [(step_kernel, geometry(n) | {"SUMS_ONLY": sums}) for n, sums in variants]
    kernels += [(kernel, {"LENGTH": 3072}) for kernel in (ball_kernel, boundary_kernel)]
    kernels += [(ball_kernel, {"LENGTH": 150528})]
    print(json.dumps([resources(int(sys.argv[1]), *kernel) for kernel in kernels]))
