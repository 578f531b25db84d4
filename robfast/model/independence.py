"""Tests what every attack assumes: that an image's output depends on that image alone."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from robfast.core.errors import InputError, RobfastError, first_line
from robfast.core.verdict import rounding, without_masks
from robfast.model.probing import FAILURES, Probe

PLACES = 8  # in a batch, that two images are tried at
MORE_IMAGES, BISECTIONS = 32, 10
REPEATS = 16  # a coin flip in the model goes unseen once in 65,536 times
# Of the logits' spread. An ODE solver chooses its steps for the whole batch, and stays below it.
LEAK = 3e-3
LEAK_BETWEEN_SIZES = 0.05  # other kernels round otherwise, which a quantised model magnifies


class FoundRandom(RobfastError):
    """The checks missed it, so the job must begin again."""


def differ(a: Tensor, b: Tensor, share: float = 0) -> bool:
    share = max(share, 4 * rounding(a.dtype))
    a, b = (without_masks(logits.double()).nan_to_num(0, 0, 0) for logits in (a, b))
    spread = a.amax(1) - a.amin(1) + (0.01 if a.shape[1] > 1 else 1) * a.abs().amax(1)
    return bool(((a - b).abs().amax(1) > share * spread).any())


def varies(probe: Probe, images: Tensor, logits: Tensor, repeats: int) -> bool:
    return any(differ(logits, probe.logits(images)) for _ in range(repeats))


def varies_elsewhere(probe: Probe) -> bool:
    """Votes and rounded outputs are steady far from the decision boundary. So this tries more
    images, and then closes in on the boundary between two that the model tells apart."""
    count = min(len(probe.source), MORE_IMAGES)
    ids = [place * len(probe.source) // count for place in range(count)]
    ends: dict[int, Tensor] = {}
    for _, images in probe.source.batches(ids, probe.rows):
        if varies(probe, images, logits := probe.logits(images), 2):
            return True
        ends = dict([*ends.items(), *zip(logits.argmax(1).tolist(), images, strict=True)][:2])
    if len(ends) < 2 or probe.threat.region:
        return False
    (label, near), (_, far) = ends.items()
    for _ in range(BISECTIONS):
        middle = ((near + far) / 2)[None]
        if varies(probe, middle, logits := probe.logits(middle), 2):
            return True
        near, far = (middle[0], far) if logits.argmax() == label else (near, middle[0])
    return False


def attributes(module: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each, and a copy of what may change in place."""

    def content(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return value[:] if isinstance(value, list) else None

    held = {name: value for name, value in vars(module).items() if not name.startswith("_forward")}
    return {name: (value, content(value)) for name, value in (held | module._buffers).items()}


def put_back(module: nn.Module, before: dict[str, tuple[Any, Any]]) -> Iterator[str]:
    """Yields the names of the attributes that had changed."""
    for name in vars(module).keys() - before.keys():
        if not name.startswith("_forward"):
            delattr(module, name)
            yield name
    for name, (value, content) in before.items():
        if getattr(module, name, None) is not value:
            setattr(module, name, value)
        elif isinstance(value, Tensor) and not torch.equal(value, content):
            value.detach().copy_(content)
        elif isinstance(value, list) and list(map(id, value)) != list(map(id, content)):
            value[:] = content
        else:
            continue
        yield name


def refuse_state(probe: Probe) -> None:
    """The output varies though no global generator is drawn from. State is to blame if the output
    repeats once the modules' attributes are put back."""
    before: dict[nn.Module, dict[str, tuple[Any, Any]]] = {}

    def note(module: nn.Module, _: object) -> None:
        before.setdefault(module, attributes(module))

    with nn.modules.module.register_module_forward_pre_hook(note):
        logits = probe.logits(probe.pair)
    changed = [f"{type(m).__name__}.{name}" for m in before for name in put_back(m, before[m])]
    if changed and not differ(logits, probe.logits(probe.pair)):
        raise InputError(
            f"the model keeps state between calls, in {', '.join(changed[:3])}, so the same image "
            "gives other outputs; reset that at the start of `forward`"
        )


def dependence(model: object, on: str = "the others in its batch") -> InputError:
    """It names the layer to blame, if there is one."""
    cause = "look for what works across axis 0, such as a mean or dynamic quantisation"
    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if re.search(r"quantized\.dynamic", type(layer).__module__):
            cause = "dynamic quantisation takes its scale from the whole batch, so make it static"
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm) and (
            layer.training or layer.running_mean is None
        ):
            cause = "its batch norm uses the batch's statistics, so give it running ones"
    return InputError(
        f"the model's output for one image depends on {on}; {cause}, or use a batch size of 1"
    )


def in_three(probe: Probe) -> Tensor:
    """The pair's logits from other places in a batch of another size."""
    try:
        return probe.logits(probe.pair[[1, 1, 0]])[[2, 0]]
    except FAILURES as error:
        raise InputError(
            f"the model took a batch of 2 and then failed on one of 3 ({first_line(error)}); it "
            "keeps state between calls or needs one batch size, so reset that state in `forward`"
        ) from error


def is_repeatable(probe: Probe) -> bool:
    """Refuses a model with state, or whose rows affect each other, unless randomness hides it."""
    pair, device, model = probe.pair, probe.pair.device, probe.adapter.model
    # Drawing numbers does not make a model random: some draw and ignore them in eval mode.
    logits, has_drawn = probe.logits(pair), bool(probe.generators)
    if varies(probe, pair, logits, REPEATS if has_drawn else 1):
        if not has_drawn:
            refuse_state(probe)
        in_three(probe)
        return False
    if has_drawn and varies_elsewhere(probe):
        return False

    def differs_by_chance(
        images: Tensor, ours: Tensor, theirs: Tensor, share: float, on: str
    ) -> bool:
        """Raises if they differ, unless the model proves to be random."""
        if not differ(ours, theirs, share):
            return False
        if varies(probe, pair, logits, REPEATS) or varies(
            probe, images, probe.logits(images), REPEATS
        ):
            return True
        raise dependence(model, on)

    noise = torch.rand(pair.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    for kept in (0, 1):
        mixed = pair.clone()
        low, high = probe.threat.limits(pair[[kept]])
        mixed[1 - kept] = low + (high - low) * noise.to(device)
        if differs_by_chance(
            mixed, logits[[kept]], probe.logits(mixed)[[kept]], LEAK, "the others in its batch"
        ):
            return False
    swapped, place = probe.logits(pair.flip(0)).flip(0), "its place in the batch"
    return not (
        differs_by_chance(pair, logits, swapped, LEAK, place)
        or differs_by_chance(
            pair, logits, in_three(probe), LEAK_BETWEEN_SIZES, f"{place}, or the batch's size"
        )
    )
