"""The rewrites of a captured graph, and the faster model that they give.

Only torch's exact classes are replaced, since a subclass may compute something else.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from robfast.kernels.cpu import layers
from robfast.kernels.dispatch import available_backends
from robfast.tuning.fused_activations import fuse_activations
from robfast.tuning.graph import Graph, capture_graph
from robfast.tuning.options import Tuning
from robfast.tuning.precision import reduce_precision
from robfast.tuning.waits import download_switches, upload_constants


class Affine(nn.Module):
    """Batch norm in eval mode, with a backward pass that is one multiplication."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
        self.register_buffer("scale", scale[:, None, None])
        self.register_buffer("shift", shift[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


def is_swish(layer: nn.Module, device: torch.device) -> bool:
    """By its values and slopes, since every code base has a Swish of its own."""
    if type(layer).__module__.startswith("torch.") or layer.state_dict():
        return False
    x = torch.linspace(-30, 30, 480, device=device).view(2, 3, 8, 10).requires_grad_()
    try:
        with torch.enable_grad():
            theirs, ours = layer(x.clone()), nn.functional.silu(x)
            slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (theirs, ours)]
        return all(torch.allclose(a, b, atol=1e-5) for a, b in ((theirs, ours), slopes))
    except Exception:  # whatever else it is, it was not made for this input
        return False


def fold_batch_norms(graph: Graph, tuning: Tuning) -> None:
    """Into a convolution that feeds nothing else. Any other becomes one multiply-add."""
    convs = {
        calls[0].output_grad_fn: conv
        for conv, calls in graph.calls.items()
        if type(conv) is nn.Conv2d and len(calls) == 1
    }
    for norm, (call, *more) in graph.calls.items():
        if type(norm) is not nn.BatchNorm2d or norm.running_mean is None or norm.training:
            continue
        source = call.input_grad_fn
        if source is not None and source in convs and graph.users[source] == 1 and not more:
            graph.replacements[convs[source]] = fuse_conv_bn_eval(convs[source], norm)
            graph.replacements[norm] = nn.Identity()
        else:
            graph.replacements[norm] = Affine(norm)


def fuse_swish(graph: Graph, tuning: Tuning) -> None:
    for module in graph.calls:
        if is_swish(module, graph.device):
            graph.replacements[module] = nn.SiLU()


def remove_drop_paths(graph: Graph, tuning: Tuning) -> None:
    """Those that do nothing. Each has its own rate, for which its block would be compiled again."""
    for module, calls in graph.calls.items():
        is_drop_path = type(module).__name__.endswith(("DropPath", "StochasticDepth"))
        if is_drop_path and not (module.training or any(call.body for call in calls)):
            graph.replacements[module] = nn.Identity()


def lower_to_native_layers(graph: Graph, tuning: Tuning) -> None:
    if Tuning.NATIVE not in tuning:
        return
    packs_linears = Tuning.COMPILE not in tuning
    for original, layer in graph.modules(nn.Conv2d, nn.Linear):
        if isinstance(layer, nn.Conv2d) and layers.suits_convolution(layer):
            graph.replacements[original] = layers.Convolution(layer)
        elif packs_linears and isinstance(layer, nn.Linear) and layers.suits_packed_linear(layer):
            graph.replacements[original] = layers.PackedLinear(layer)


def convert_layout(graph: Graph, tuning: Tuning) -> None:
    """Of the convolutions that torch still runs."""
    for _, layer in graph.modules(nn.Conv2d):
        if Tuning.CHANNELS_LAST in tuning and isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)


# In order. Each sees the replacements of those before it.
REWRITES = (
    fold_batch_norms,
    fuse_swish,
    remove_drop_paths,
    lower_to_native_layers,
    convert_layout,
    reduce_precision,
    upload_constants,
    download_switches,
)


def rewritten_graph(model: nn.Module, images: Tensor, tuning: Tuning) -> Graph:
    """Of a frozen copy of the model. Makes one forward pass over the images."""
    graph = capture_graph(copy.deepcopy(model).requires_grad_(False), images)
    for rewrite in REWRITES:
        rewrite(graph, tuning)
    return graph


def copy_attributes(layer: nn.Module, replacement: nn.Module) -> None:
    """A model may read any of them, perhaps in a branch that no trial takes."""
    for name, value in vars(layer).items():
        if not hasattr(replacement, name):
            vars(replacement)[name] = value
    for name, tensor in (layer._parameters | layer._buffers).items():
        if not hasattr(replacement, name):
            replacement.register_buffer(name, None if tensor is None else tensor.detach())


def replace_layers(model: nn.Module, new: Callable[[nn.Module], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, layer in parent._modules.items():
            if layer is not None and (replacement := new(layer)) is not layer:
                copy_attributes(layer, replacement)
                parent._modules[name] = replacement


def rewritten(model: nn.Module, images: Tensor, tuning: Tuning) -> nn.Module:
    """A frozen copy with the replacements in place. Makes one forward pass over the images, and
    on CUDA a gradient pass too."""
    graph = rewritten_graph(model, images, tuning)
    whole = nn.Sequential(graph.model)  # so that the model itself can be replaced
    replace_layers(whole, lambda layer: graph.replacements.get(layer, layer))
    network = whole[0].requires_grad_(False)
    if images.is_cuda and "triton" in available_backends(images.device):
        return fuse_activations(network, images, tuning.autocast)
    return network
