"""Puts a frozen copy in half precision, apart from its input normalisation and its last layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robfast.tuning.graph import Graph, ModuleCall, Node, base_of, upstream
from robfast.tuning.options import Tuning

PRODUCTS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear


class Float32(nn.Module):
    """For a last layer: bf16 resolves a logit near 8 only to 0.06."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())


def cast_input(dtype: torch.dtype, layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
    if inputs and inputs[0].dtype != dtype:
        return (inputs[0].to(dtype), *inputs[1:])
    return None


def last_layers(graph: Graph) -> list[nn.Module]:
    """Those with weights that feed no convolution or linear layer. An ensemble has several."""
    feeders = upstream(
        call.input_grad_fn
        for layer, calls in graph.calls.items()
        if isinstance(layer, PRODUCTS)
        for call in calls
    )
    return [
        layer
        for layer, calls in graph.calls.items()
        if graph.replacements.get(layer, layer).state_dict()
        and all(call.base_grad_fn and call.base_grad_fn not in feeders for call in calls)
    ]


def input_constants(graph: Graph) -> set[Tensor]:
    """What the images meet before their first convolution or linear layer."""
    early: set[Node] = {graph.input}
    constants: set[Tensor] = set()
    for node in graph.nodes:
        is_early = node.inputs and early.issuperset(node.inputs)
        if not is_early or isinstance(node.function, PRODUCTS):
            continue
        early.add(node)
        if isinstance(node.function, nn.Module):
            constants.update(tensors_of(graph.replacements.get(node.function, node.function)))
        for call in node.body if isinstance(node, ModuleCall) else [node]:
            arguments = tree_leaves((call.args, call.kwargs))
            constants.update(base_of(x) for x in arguments if isinstance(x, Tensor))
    return constants


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def convert(module: nn.Module, dtype: torch.dtype, kept: set[Tensor]) -> None:
    """The module's own tensors. A scalar never widens a result, so it needs no rounding."""
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is None or not (tensor.is_floating_point() and tensor.ndim):
            continue
        if tensor not in kept and base_of(tensor) not in kept:
            half = tensor.detach().to(dtype)
            is_parameter = name in module._parameters
            setattr(module, name, nn.Parameter(half, requires_grad=False) if is_parameter else half)


def reduce_precision(graph: Graph, tuning: Tuning) -> None:
    """Under autocast, other layers keep float32 weights, and torch chooses where to cast."""
    if tuning.dtype is None:
        return
    kept = input_constants(graph)
    for layer in last_layers(graph):
        graph.replacements[layer] = Float32(graph.replacements.get(layer, layer))
        kept.update(tensors_of(graph.replacements[layer]))

    for original in graph.model.modules():
        module = graph.replacements.get(original, original)
        if Tuning.AUTOCAST not in tuning:
            convert(module, tuning.dtype, kept)
            if isinstance(module, PRODUCTS):
                module.register_forward_pre_hook(partial(cast_input, tuning.dtype))
        elif original in graph.calls and type(original) in (nn.Conv2d, nn.Linear, nn.BatchNorm2d):
            convert(module, tuning.dtype, kept)
