"""Gives a frozen network the fused activation kernel, if its code allows that."""

from typing import Any

import torch
from torch import Tensor, nn

from robfast.kernels.activation import choice
from robfast.tuning.deferral import Deferring, real


class FusedActivations(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        # The compiler does its own fusing, and torch's operators beat the kernel's eager form.
        if torch.compiler.is_compiling() or images.device in choice.failed:
            return self.network(images)
        with Deferring(images.device) as deferring:
            outputs = self.network(images)
        deferring.compute_held()
        return real(outputs)


def fuse_activations(network: nn.Module, images: Tensor, dtype: torch.dtype | None) -> nn.Module:
    """The network itself, if a gradient pass finds nothing to fuse, or finds an obstacle."""
    autocast = torch.autocast(images.device.type, dtype, dtype is not None, cache_enabled=False)
    x = images.detach().requires_grad_()
    try:
        with torch.enable_grad():
            with autocast, Deferring(images.device) as deferring:
                outputs = network(x.clone())
            outputs = real(outputs)
            torch.autograd.grad(outputs, x, torch.ones_like(outputs))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a fault of the model's own shows again in the copy's trial
        return network
    # One pass says nothing of the branches that other values would take.
    is_sound = not (deferring.may_branch or outputs.isnan().any())
    return FusedActivations(network) if deferring.fused and is_sound else network
