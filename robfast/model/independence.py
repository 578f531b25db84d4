"""Tests what every attack assumes: that an image's output depends on that image alone."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robfast.core.errors import DependsOnBatch, InputError, RobfastError, first_line
from robfast.core.randomness import generator_states, generators_kept, seed_generators
from robfast.core.verdict import rounding, without_masks
from robfast.model.probing import FAILURES, Probe

PLACES = 8  # in a batch, that two images are tried at
MORE_IMAGES = 32
BISECTIONS = 10
REPEATS = 16  # a coin flip in the model goes unseen once in 65,536 times
# Of the logits' spread. An ODE solver chooses its steps for the whole batch, and stays below it.
LEAK = 3e-3
SEED_CALLS = 1000  # for which a seed of the model's own must stay the same
SEED_SECONDS = 1  # and for this long, since a clock's seconds are a common seed
LEAK_BETWEEN_SIZES = 0.05  # other kernels round otherwise, which a quantised model magnifies


class FoundRandom(RobfastError):
    """The checks missed it, so the job must begin again."""


def differ(a: Tensor, b: Tensor, share: float = 0) -> bool:
    """Whether any row differs by more than this share of its spread, and more than rounding."""
    share = max(share, 4 * rounding(a.dtype))
    a = without_masks(a.double()).nan_to_num(nan=0, posinf=0, neginf=0)
    b = without_masks(b.double()).nan_to_num(nan=0, posinf=0, neginf=0)
    size = a.abs().amax(1)
    spread = a.amax(1) - a.amin(1) + 0.01 * size if a.shape[1] > 1 else size
    difference = (a - b).abs().amax(1)
    return bool((difference > share * spread).any())


def varies(probe: Probe, images: Tensor, logits: Tensor, repeats: int) -> bool:
    return any(differ(logits, probe.logits(images)) for _ in range(repeats))


def varies_elsewhere(probe: Probe) -> bool:
    """Votes and rounded outputs are steady far from the decision boundary. So this tries more
    images, and then closes in on the boundary between two that the model tells apart."""
    count = min(len(probe.source), MORE_IMAGES)
    ids = [place * len(probe.source) // count for place in range(count)]
    image_by_class: dict[int, Tensor] = {}  # for the first two classes that the model predicts
    for _, images in probe.source.batches(ids, probe.rows):
        logits = probe.logits(images)
        if varies(probe, images, logits, repeats=2):
            return True
        for predicted, image in zip(logits.argmax(1).tolist(), images, strict=True):
            if predicted in image_by_class or len(image_by_class) < 2:
                image_by_class[predicted] = image
    if len(image_by_class) < 2 or probe.threat.region:
        return False
    near_class, far_class = image_by_class
    near = image_by_class[near_class]
    far = image_by_class[far_class]
    for _ in range(BISECTIONS):
        middle = (near + far) / 2
        logits = probe.logits(middle[None])
        if varies(probe, middle[None], logits, repeats=2):
            return True
        if logits.argmax() == near_class:
            near = middle
        else:
            far = middle
    return False


class Attribute(NamedTuple):
    value: Any
    content: Any  # a copy, if it may change in place


def attributes(module: nn.Module) -> dict[str, Attribute]:
    """Its buffers too, and not its forward hooks."""

    def content(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return list(value) if isinstance(value, list) else None

    return {
        name: Attribute(value, content(value))
        for name, value in (vars(module) | module._buffers).items()
        if not name.startswith("_forward")
    }


def put_back(module: nn.Module, before: dict[str, Attribute]) -> Iterator[str]:
    """Yields the names of the attributes that had changed."""
    for name in vars(module).keys() - before.keys():
        if not name.startswith("_forward"):
            delattr(module, name)
            yield name
    for name, (value, content) in before.items():
        if getattr(module, name, None) is not value:
            setattr(module, name, value)
            yield name
        elif isinstance(value, Tensor) and not torch.equal(value, content):
            value.detach().copy_(content)
            yield name
        elif isinstance(value, list) and list(map(id, value)) != list(map(id, content)):
            value[:] = content
            yield name


def refuse_state(probe: Probe) -> None:
    """The output varies though no global generator is drawn from. State is to blame if the output
    repeats once the modules' attributes are put back."""
    before: dict[nn.Module, dict[str, Attribute]] = {}

    def note_attributes(module: nn.Module, _: object) -> None:
        before.setdefault(module, attributes(module))

    with nn.modules.module.register_module_forward_pre_hook(note_attributes):
        logits = probe.logits(probe.pair)
    changed = []
    for module, saved in before.items():
        changed += [f"{type(module).__name__}.{name}" for name in put_back(module, saved)]
    if changed and not differ(logits, probe.logits(probe.pair)):
        raise InputError(
            f"the model keeps state between calls, in {', '.join(changed[:3])}, so the same image "
            "gives other outputs; reset that at the start of `forward`"
        )


def dependence(model: object, on: str = "the others in its batch") -> InputError:
    """It names the layer to blame, if there is one."""
    remedy = "look for what works across axis 0, such as a mean or dynamic quantisation"
    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if "quantized.dynamic" in type(layer).__module__:
            remedy = "dynamic quantisation takes its scale from the whole batch, so make it static"
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm) and (
            layer.training or layer.running_mean is None
        ):
            remedy = "its batch norm uses the batch's statistics, so give it running ones"
    return DependsOnBatch(
        f"the model's output for one image depends on {on}",
        remedy,
        in_python="use a batch size of 1",
        on_command_line="use --batch-size 1",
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


class BatchTrial(NamedTuple):
    """The same images' logits from two batches. If they differ, they depend on `cause`."""

    cause: str
    images: Tensor
    expected: Tensor
    actual: Tensor
    tolerance: float = LEAK


def with_other_replaced(probe: Probe, kept: int) -> Tensor:
    """The pair, with noise in place of the image that is not kept."""
    pair = probe.pair
    noise = torch.rand(pair.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    low, high = probe.threat.limits(pair[[kept]])
    mixed = pair.clone()
    mixed[1 - kept] = low + (high - low) * noise.to(pair.device)
    return mixed


def check_random_rows(probe: Probe) -> None:
    """Refuses a random model whose rows affect each other when its draws are held fixed."""
    device = probe.pair.device

    def with_fixed_draws(images: Tensor) -> tuple[Tensor, list[bytes]]:
        with generators_kept(device, *probe.generators):
            seed_generators(device, probe.generators, "rows")
            logits = probe.logits(images)
            states = generator_states(device)
        return logits, [states[name] for name in sorted(probe.generators)]

    logits, end_states = with_fixed_draws(probe.pair)
    beside_noise, other_end_states = with_fixed_draws(with_other_replaced(probe, kept=0))
    if other_end_states != end_states:  # it draws more numbers for some images than for others
        return
    if differ(logits[:1], beside_noise[:1], LEAK):
        can_fix_draws = not any(
            differ(logits, with_fixed_draws(probe.pair)[0]) for _ in range(REPEATS)
        )
        if can_fix_draws:
            raise dependence(probe.adapter.model)


def batch_trials(probe: Probe, logits: Tensor) -> Iterator[BatchTrial]:
    """`logits` are the pair's. The model runs only as each trial is asked for."""
    pair = probe.pair
    for kept in (0, 1):
        mixed = with_other_replaced(probe, kept)
        beside_noise = probe.logits(mixed)[[kept]]
        yield BatchTrial("the others in its batch", mixed, logits[[kept]], beside_noise)
    swapped = probe.logits(pair.flip(0)).flip(0)
    yield BatchTrial("its place in the batch", pair, logits, swapped)
    cause = "its place in the batch, or the batch's size"
    yield BatchTrial(cause, pair, logits, in_three(probe), tolerance=LEAK_BETWEEN_SIZES)


def seeds_itself(probe: Probe) -> bool:
    """Of a model that draws noise: whether two calls leave the global generators the same."""
    end_states = []
    for _ in range(2):
        probe.logits(probe.pair)
        end_states.append(generator_states(probe.pair.device))
    return end_states[0] == end_states[1]


def check_seed_is_fixed(probe: Probe, logits: Tensor) -> None:
    """A seed from a clock or a counter may last for a whole job, and its examples no longer."""
    next_tick = time.monotonic() + SEED_SECONDS
    has_changed = varies(probe, probe.pair, logits, SEED_CALLS)
    if not has_changed:
        time.sleep(max(next_tick - time.monotonic(), 0))
        has_changed = varies(probe, probe.pair, logits, repeats=1)
    if has_changed:
        raise InputError(
            "the model seeds its own random noise, and the seed changes only now and then, so an "
            "example would fool it only for a while",
            "draw fresh noise in every call without seeding, or use one fixed seed",
        )


def is_repeatable(probe: Probe) -> bool:
    """Refuses a model with state, or whose rows affect each other."""
    pair = probe.pair
    logits = probe.logits(pair)
    # Drawing numbers does not make a model random: some draw and ignore them in eval mode.
    has_drawn = bool(probe.generators)
    repeats = REPEATS if has_drawn else 1
    if not has_drawn and probe.first_logits is not None and not differ(logits, probe.first_logits):
        repeats = 0  # it has just repeated its first call
    if varies(probe, pair, logits, repeats):
        if not has_drawn:
            refuse_state(probe)
        in_three(probe)  # refuses a model that fails at another batch size
        if has_drawn:
            check_random_rows(probe)
        return False
    if has_drawn and varies_elsewhere(probe):
        return False

    for trial in batch_trials(probe, logits):
        if differ(trial.expected, trial.actual, trial.tolerance):
            if varies(probe, pair, logits, REPEATS):
                return False
            if varies(probe, trial.images, probe.logits(trial.images), REPEATS):
                return False
            raise dependence(probe.adapter.model, trial.cause)
    if probe.may_draw_noise and seeds_itself(probe):
        check_seed_is_fixed(probe, logits)
    probe.steady_logits = logits
    probe.passes.add(len(pair))  # for `check_still_steady`, which runs after the last count
    return True


def check_still_steady(probe: Probe) -> None:
    """At the end of a job. Slow randomness and slow state pass every check at its start."""
    expected = probe.steady_logits
    probe.steady_logits = None  # once is enough
    if expected is not None and differ(expected, probe.logits(probe.pair), LEAK):
        raise InputError(
            "the model's outputs for the same images changed during the job, so no figure of it "
            "holds: it keeps state between calls, or draws random noise that it seldom renews",
            "reset that state in `forward`, or draw fresh noise in every call without seeding",
        )
