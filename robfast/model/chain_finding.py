"""Finds the modules whose calls are worth a checkpoint each; see chains.py."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robfast.model.adapter import Adapter, Chain
from robfast.model.batching import layer_sizes
from robfast.model.chains import Arguments, Replay, around_calls
from robfast.model.independence import differ
from robfast.model.probing import FAILURES, Probe

LEAST_SPARED = 2**23  # bytes for each image; less is not worth a second forward pass


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def spared_bytes(adapter: Adapter, modules: list[nn.Module], image: Tensor) -> dict[nn.Module, int]:
    """What each module's layers put out in a pass, less its largest call's and its arguments."""
    spared = Counter[nn.Module]()
    largest = Counter[nn.Module]()

    @contextmanager
    def measured(module: nn.Module, arguments: Arguments) -> Iterator[None]:
        first_layer = len(sizes)
        yield
        size = sum(sizes[first_layer:])
        spared[module] += size - sum(tensor.nbytes for tensor in tensors_in(arguments))
        largest[module] = max(largest[module], size)

    with layer_sizes(adapter) as sizes, around_calls(modules, measured):
        adapter(image.clone())
    return {module: spared[module] - largest[module] for module in spared}


def can_be_replayed(adapter: Adapter, module: nn.Module, probe: Probe) -> bool:
    """Whether its first call gives the same again, once the pass has ended. It does not if it
    keeps a state, or has a generator of its own."""
    replays: list[Replay] = []
    outputs: list[list[Tensor]] = []

    @contextmanager
    def recorded(_: nn.Module, arguments: Arguments) -> Iterator[None]:
        if not replays:
            replays.append(Replay(module, arguments, probe.pair.device))
        yield

    def keep(_module: nn.Module, _args: object, output: object) -> None:
        if not outputs:
            outputs.append([tensor.clone() for tensor in tensors_in(output)])

    probe.passes.add(1)
    with suppress(*FAILURES):
        with module.register_forward_hook(keep, prepend=True), around_calls([module], recorded):
            adapter(probe.pair[:1].clone())
        again = tensors_in(replays[0].output(probe.generators))
        pairs = list(zip(outputs[0], again, strict=True))
        return bool(pairs) and not any(differ(a.view(1, -1), b.view(1, -1)) for a, b in pairs)
    return False


@torch.no_grad()
def chain_of(adapter: Adapter, probe: Probe) -> Chain | None:
    if not isinstance(adapter.model, nn.Module):
        return None
    names = {
        module: name
        for name, module in adapter.model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # it takes no hooks
    }
    probe.passes.add(1)
    spared = spared_bytes(adapter, list(names), probe.pair[:1])
    steps: list[nn.Module] = []
    for module in sorted(spared, key=spared.__getitem__, reverse=True):
        if spared[module] < LEAST_SPARED:
            break
        is_nested = any(module in step.modules() or step in module.modules() for step in steps)
        if not is_nested and can_be_replayed(adapter, module, probe):
            steps.append(module)
    if not steps:
        return None
    return Chain(
        [names[step] for step in steps], sum(spared[step] for step in steps), probe.generators
    )
