"""Removes a copy's needless waits for the device, each of which would rule out CUDA graphs."""

from torch import Tensor, nn

from robfast.tuning.graph import Graph, ModuleCall
from robfast.tuning.options import Tuning


def upload_constants(graph: Graph, tuning: Tuning) -> None:
    """RaWideResNet holds its mean in a plain attribute, and uploads it in every pass."""
    calls = [
        call
        for node in graph.nodes
        for call in (node.body if isinstance(node, ModuleCall) else [node])
    ]
    uploaded = {
        call.args[0]
        for call in calls
        if call.name in ("to", "cuda", "type_as") and isinstance(call.args[0], Tensor)
    }
    for module in graph.model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and value in uploaded and value.device != graph.device:
                delattr(module, name)
                module.register_buffer(name, value.detach().to(graph.device))


def download_switches(graph: Graph, tuning: Tuning) -> None:
    """MeanSparse branches on its scalar buffers. Operators take a CPU's scalar on any device."""
    for layer, calls in graph.calls.items():
        body = [node for call in calls for node in call.body]
        if any(node.name in ("bool", "item") and not node.inputs for node in body):
            for name, buffer in list(layer.named_buffers()):
                if buffer.ndim == 0:
                    setattr(layer, name, buffer.cpu())


def switches(network: nn.Module) -> list[float]:
    """A graph has the values and the branches that these gave when it was captured."""
    return [buffer.item() for buffer in network.buffers() if buffer.ndim == 0 and buffer.is_cpu]
