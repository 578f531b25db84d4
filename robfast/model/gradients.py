"""Gets a gradient out of a model, or finds out why there is none."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointFunction

from robfast.core.errors import RobfastError, first_line
from robfast.model.adapter import Adapter
from robfast.model.batching import NO_MEMORY, is_out_of_memory
from robfast.model.borrowing import tensors_of
from robfast.model.bpda import Bridging
from robfast.model.probing import FAILURES, Probe

NO_DERIVATIVE = r"derivative for .* not implemented|must implement either the backward"


class GradientCheck(NamedTuple):
    exists: bool
    error: str | None = None  # torch's own words
    is_fault: bool = False  # the model has a gradient, and its backward pass fails
    has_slope: bool = False  # it is not zero on the first image
    may_be_partial: bool = True  # the model calls non-differentiable operations


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """They refuse to give the input's gradient alone, and torch has no switch for them. Calling
    the checkpointed function directly only costs memory."""
    function: Any = CheckpointFunction
    function.apply = staticmethod(lambda run, _, *arguments: run(*arguments))
    try:
        yield
    finally:
        del function.apply  # which it inherits


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Its recurrent layers have no backward pass in eval mode, and torch's own do."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


WORKAROUNDS = {"use_reentrant": without_reentrant_checkpoints, "cudnn RNN": without_cudnn}


def in_float32(probe: Probe) -> Adapter:
    """Half precision loses small gradients, and autograd refuses weights from inference mode."""
    adapter = probe.adapter
    weights = [tensor for tensor in tensors_of(adapter.model) if tensor.is_floating_point()]
    if any(tensor.dtype != torch.float32 or tensor.is_inference() for tensor in weights):
        with suppress(*FAILURES):  # it cannot be copied, or it casts to a type of its own
            other = copy.deepcopy(adapter).float()
            other.dtype = torch.float32
            probe.passes.add(1)
            with torch.no_grad():
                other(probe.pair[:1].clone())
            return other
    return adapter


def check_gradient(adapter: Adapter, probe: Probe) -> GradientCheck:
    """Gives the adapter the workarounds that it needs."""
    image = probe.pair[:1].clone().requires_grad_()
    has_run_forward = False
    probe.passes.add(1)
    try:
        with torch.enable_grad():
            with Bridging({}) as watching:
                output = adapter(image)
            total = output.cumsum(1).sum()  # weighted, since probabilities have a constant sum
            has_run_forward = True
            if not total.requires_grad:
                return GradientCheck(exists=False)
            probe.passes.add(0, 1)
            (slope,) = torch.autograd.grad(total, image, allow_unused=True)
            return GradientCheck(
                exists=slope is not None,
                has_slope=slope is not None and bool(slope.any()),
                may_be_partial=bool(watching.met),
            )
    except FAILURES as error:
        if is_out_of_memory(error):
            raise RobfastError(NO_MEMORY) from error
        for sign, workaround in WORKAROUNDS.items():
            if sign in str(error) and workaround not in adapter.workarounds:
                adapter.workarounds += (workaround,)
                return check_gradient(adapter, probe)
        has_none = re.search(NO_DERIVATIVE if has_run_forward else "requires? grad", str(error))
        return GradientCheck(exists=False, error=first_line(error), is_fault=not has_none)
