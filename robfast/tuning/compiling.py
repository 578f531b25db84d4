"""Compiles a network's repeated blocks, each kind once for all its instances and batch sizes.

That takes a fraction of the time of compiling the whole network, and fuses nearly as much.
"""

from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from robfast.search.activations import ActivationInputs, Scales, SoftSlopes, as_one_call
from robfast.tuning.precision import PRODUCTS


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo allows a few compilations for each code object, so this one gets its own."""
    own = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(own, dynamic=False)


def kind_of(block: nn.Module) -> tuple[object, ...]:
    return type(block), tuple(weight.shape for weight in block.parameters())


def repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """The outermost modules of several layers whose class occurs twice with the same shapes."""
    candidates = {
        module
        for module in network.modules()
        if not isinstance(module, nn.ModuleList | nn.ModuleDict)
        and sum(isinstance(layer, PRODUCTS) for layer in module.modules()) > 1
    }
    kinds = Counter(map(kind_of, candidates))
    twins = {module for module in candidates if kinds[kind_of(module)] > 1}
    classes = set(map(type, twins)) - {nn.Sequential}

    def outermost(module: nn.Module) -> list[nn.Module]:
        if module in twins or type(module) in classes:
            return [module]
        return [block for child in module.children() for block in outermost(child)]

    return outermost(network)


def layers_to_compile(network: nn.Module) -> int:
    distinct = {kind_of(block): block for block in repeated_blocks(network) or [network]}
    return sum(len(list(block.modules())) for block in distinct.values())


def run_block(
    block: nn.Module, scales: Scales, widths: Tensor | None, /, *args: Any, **kwargs: Any
) -> Any:
    if widths is None:
        return block(*args, **kwargs)
    with SoftSlopes(scales, widths):
        return block(*args, **kwargs)


class CompiledBlock(nn.Module):
    def __init__(self, block: nn.Module, activations: int, code: Callable[..., Any]) -> None:
        super().__init__()
        self.block = block
        self.activations = activations  # that may have soft slopes
        self.code = code

    def __getattr__(self, name: str) -> Any:
        """The model may read its block's attributes."""
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        # Forward passes and lone images are not worth compilations of their own.
        if not (torch.is_grad_enabled() and x.requires_grad and len(x) > 1):
            return self.block(x, *args, **kwargs)
        return as_one_call(self.run, self.activations, x, *args, **kwargs)

    def run(self, x: Tensor, /, *args: Any, slopes: SoftSlopes | None = None, **kwargs: Any) -> Any:
        torch._dynamo.maybe_mark_dynamic(x, 0)
        if slopes is None:
            return self.code(self.block, (), None, x, *args, **kwargs)
        torch._dynamo.maybe_mark_dynamic(slopes.widths, 0)
        return self.code(self.block, slopes.scales, slopes.widths, x, *args, **kwargs)


def count_activations(blocks: list[nn.Module], run: Callable[[], object]) -> dict[nn.Module, int]:
    """In each block that `run` calls with a tensor first."""
    seen: list[torch.Size] = []
    counts: dict[nn.Module, int] = {}

    def leave(block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            counts[block] = len(seen)

    hooks = [block.register_forward_pre_hook(lambda *_: seen.clear()) for block in blocks]
    hooks += [block.register_forward_hook(leave) for block in blocks]
    with torch.no_grad(), ActivationInputs(lambda x: seen.append(x.shape)):
        run()
    for hook in hooks:
        hook.remove()
    return counts


def compile_blocks(network: nn.Module, blocks: list[nn.Module], run: Callable[[], object]) -> None:
    """In place. `run` makes one forward pass of the network."""
    activations = count_activations(blocks, run)
    code = {kind: compiled(run_block) for kind in set(map(kind_of, activations))}
    for parent in list(network.modules()):
        for name, block in parent._modules.items():
            if block is not None and block in activations:
                wrapped = CompiledBlock(block, activations[block], code[kind_of(block)])
                parent._modules[name] = wrapped
