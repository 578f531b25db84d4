"""Rewrites a copy of a model, layer by layer. One recorded pass shows how the layers connect, so
the model need not be traceable. Only torch's exact classes are touched: a subclass may differ."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from robfast.kernels import convolution, linear
from robfast.tuning.options import Tuning


class Call(NamedTuple):
    """The autograd nodes that made a layer's input and its output."""

    source: object
    result: object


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


class Float32(nn.Module):
    """For the last layer: bf16 resolves a logit near 8 only to 0.06."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def record(model: nn.Module, images: Tensor) -> tuple[dict[nn.Module, list[Call]], Counter[object]]:
    """The calls of each childless layer without hooks, in order, and each node's users."""
    calls: dict[nn.Module, list[Call]] = defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nodes = (getattr(value, "grad_fn", None) for value in (next(iter(inputs), None), output))
        calls[layer].append(Call(*nodes))

    layers = [m for m in model.modules() if not (m._modules or has_hooks(m))]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.enable_grad():
        pending = [model(images.detach().requires_grad_().clone()).grad_fn]
    for hook in hooks:
        hook.remove()
    users: Counter[object] = Counter()
    while pending:
        for node, _ in getattr(pending.pop(), "next_functions", ()):
            users[node] += 1
            if users[node] == 1:
                pending.append(node)
    return calls, users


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


def lend_attributes(layer: nn.Module, replacement: nn.Module) -> None:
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
                lend_attributes(layer, replacement)
                parent._modules[name] = replacement


def rewritten(model: nn.Module, images: Tensor, tuning: Tuning) -> nn.Module:
    """Makes one forward pass over the images."""
    model = copy.deepcopy(model).requires_grad_(False)
    calls, users = record(model, images)
    convs = {c[0].result: m for m, c in calls.items() if type(m) is nn.Conv2d and len(c) == 1}
    weighted = [layer for layer in calls if type(layer) in (nn.Conv2d, nn.Linear)]
    new: dict[nn.Module, nn.Module] = {layer: layer for layer in weighted}
    for layer, ((source, _), *more) in calls.items():
        if type(layer) is nn.BatchNorm2d and layer.running_mean is not None and not layer.training:
            if source is not None and source in convs and users[source] == 1 and not more:
                new[convs[source]], new[layer] = (
                    fuse_conv_bn_eval(convs[source], layer),
                    nn.Identity(),
                )
            else:
                new[layer] = Affine(layer).to(tuning.dtype)
        elif is_swish(layer, images.device):
            new[layer] = nn.SiLU()

    for original in weighted:
        layer = new[original]
        if Tuning.NATIVE in tuning and isinstance(layer, nn.Conv2d) and convolution.suits(layer):
            new[original] = convolution.Convolution(layer)
            continue
        is_packed = Tuning.NATIVE in tuning and Tuning.COMPILE not in tuning
        if is_packed and isinstance(layer, nn.Linear) and linear.suits(layer):
            new[original] = linear.PackedLinear(layer)
            continue
        if Tuning.CHANNELS_LAST in tuning:
            layer.to(memory_format=torch.channels_last)
        if tuning.dtype:
            new[original] = Float32(layer) if original is weighted[-1] else layer.to(tuning.dtype)
    whole = nn.Sequential(model)  # so that the model itself can be replaced
    replace_layers(whole, lambda layer: new.get(layer, layer))
    return whole[0].requires_grad_(False)
