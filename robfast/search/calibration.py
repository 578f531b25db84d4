"""Measures a model under the threat's noise, on the job's first images: how far each activation's
input moves, whether the outputs are squashed, and how far each class moves."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.core.verdict import Model, keeps_order
from robfast.data.sources import Source
from robfast.model.judge import FIRST_IMAGES
from robfast.search.activations import ActivationInputs, Scales
from robfast.search.smoothing import Smoothing
from robfast.search.squash import Tap, Tapping, best_stretch, is_affine

PROBES = 64  # they give a class's slope to within a tenth

Outputs: TypeAlias = dict[Tap | None, Tensor]  # what is at each tap, and the outputs under None
Scores: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]  # of outputs and their ids


class Calibration(NamedTuple):
    smoothing: Smoothing
    changes: NDArray[np.float32]  # of the scores: a row for each probe
    passes: Passes
    eps: float  # that the noise stood for

    def spreads(self, label: int) -> list[float]:
        """How far the probes moved the margin between this class and each other."""
        moves = self.changes - self.changes[:, label, None]
        spreads = np.sqrt(np.square(moves, dtype=float).mean(0))
        # A class that no probe moved may still move, further off.
        moved = np.sort(spreads[spreads > 0])  # np.median's first call takes 30 ms of imports
        typical = (moved[(len(moved) - 1) // 2] + moved[len(moved) // 2]) / 2 if len(moved) else 1.0
        found: list[float] = np.where(spreads > 0, spreads, typical).tolist()
        return found


class Movement:
    """How far noise moves each channel of an activation's input."""

    def __init__(self) -> None:
        self.squares: Tensor | None = None  # summed over rows
        self.rows = 0
        self.is_measurable = True  # its rows are images, with the same channels in every call

    def add(self, squares: Tensor) -> None:
        """The mean square change of each channel, with a row for each image."""
        if self.squares is None:
            self.squares = squares.new_zeros(squares.shape[1], dtype=torch.float64)
        if len(self.squares) != squares.shape[1]:
            self.is_measurable = False
            return
        self.squares += squares.sum(0, dtype=torch.float64)
        self.rows += len(squares)

    def scale(self) -> Tensor | None:
        if self.squares is None or not self.is_measurable:
            return None
        # Rounded, to forget the order of the sum, which follows the batch size.
        return (self.squares / self.rows).sqrt().nan_to_num(0, 0).bfloat16().float()


class Calibrator:
    """It fills its tables in place: small tensors kept between large ones fragment the heap."""

    def __init__(
        self,
        model: Model,
        classes: int,
        image: Tensor,
        scores: Scores | None,
        *,
        images: int,
        copies: int,
    ) -> None:
        self.model = model
        self.classes = classes
        self.scores = scores
        self.passes = Passes()
        self.movements: list[Movement] = []  # of each activation
        _, tapping = self.watch(image[None], lambda _: self.movements.append(Movement()))
        self.taps = [] if scores else tapping.taps()  # those met in every pass so far
        self.table_shape = (1 + copies, images)  # the clean images, and then each noisy copy
        self.tables: Outputs = {}

    def watch(
        self, images: Tensor, take: Callable[[Tensor], None], rotated: Tap | None = None
    ) -> tuple[Tensor, Tapping]:
        self.passes.add(len(images))
        with torch.no_grad(), ActivationInputs(take), Tapping(self.classes, rotated) as tapping:
            return self.model(images.clone()), tapping

    def record(
        self, copy: int, ids: list[int], images: Tensor, take: Callable[[Tensor], None]
    ) -> None:
        outputs, tapping = self.watch(images, take)
        found: Outputs = {None: self.scores(outputs, ids).detach() if self.scores else outputs}
        for tap in self.taps:
            tapped = tapping.at(tap, len(images))
            if tapped is not None:
                found[tap] = tapped.detach()
        self.taps = [tap for tap in self.taps if tap in found]
        for place, rows in found.items():
            if place not in self.tables:
                self.tables[place] = rows.new_empty(*self.table_shape, rows.shape[1], device="cpu")
            self.tables[place][copy, ids] = rows.cpu()

    def compare(self, ids: list[int], clean: Tensor, probes: Iterable[Tensor]) -> None:
        """Records the outputs of a batch and of each noisy copy, and how the activations move."""
        inputs: list[Tensor] = []
        squares: list[Tensor | None] = []

        def measure(x: Tensor) -> None:
            before = inputs[len(squares)] if len(squares) < len(inputs) else None
            if before is None or x.shape != before.shape or x.ndim < 2:
                squares.append(None)
            else:
                squares.append((x.float() - before).square_()[..., None].flatten(2).mean(2))

        self.record(0, ids, clean, lambda x: inputs.append(x.clone()))
        for copy, noisy in enumerate(probes, 1):
            self.record(copy, ids, noisy, measure)
            for number, movement in enumerate(self.movements):
                # A model that works through its batch in parts meets an activation in each.
                calls = squares[number :: len(self.movements)]
                parts = [part for part in calls if part is not None]
                if not (parts and len(clean) in (1, sum(map(len, parts)))):
                    movement.is_measurable = False
                    continue
                for part in parts:
                    movement.add(part)
            squares.clear()

    def seen(self) -> Outputs:
        """The clean images' rows come first."""
        return {place: self.tables[place].flatten(0, 1) for place in (*self.taps, None)}

    def scales(self) -> Scales:
        scales = [movement.scale() for movement in self.movements]
        return scales if any(scale is not None for scale in scales) else ()

    def follows(self, tap: Tap, batches: Iterable[Tensor], outputs: Tensor) -> bool:
        """Whether the outputs come from this tap alone: rotate its classes, and they rotate too."""
        rotated = torch.cat([self.watch(batch, lambda _: None, tap)[0].cpu() for batch in batches])
        return is_affine(outputs[: len(rotated)].roll(1, 1), rotated)

    def unsquashed(self, seen: Outputs, batches: Callable[[], Iterable[Tensor]]) -> Tap | None:
        """The earliest tap that orders the classes, unless the outputs are as good."""
        outputs = seen[None]
        for tap, scores in seen.items():
            if tap is not None and keeps_order(scores, outputs):
                if is_affine(scores, outputs):
                    return None
                if self.follows(tap, batches(), outputs):
                    return tap
        return None

    def gradient(self, smoothing: Smoothing, image: Tensor, width: float) -> Tensor:
        self.passes.add(1)
        with torch.enable_grad():
            x = image[None].clone().requires_grad_()
            scores = smoothing.run(self.model, x, x.new_full((1,), width))[0, -self.classes :]
            self.passes.add(0, scores.requires_grad)
            lead = scores.topk(2).values.diff() if len(scores) > 1 else scores
            return torch.autograd.grad(lead.sum(), x)[0]

    def softens(self, smoothing: Smoothing, image: Tensor) -> bool:
        """Whether soft slopes work. They may expose an infinite slope, or miss a recomputation."""
        with suppress(RuntimeError):
            true = self.gradient(replace(smoothing, scales=()), image, 0)
            hard, soft = (self.gradient(smoothing, image, width) for width in (0, 1))
            return bool((hard - true).norm() <= 0.02 * true.norm() and soft.isfinite().all())
        return False


def calibrate(
    model: Model,
    source: Source,
    classes: int,
    threat: Threat,
    seed: int,
    device: torch.device,
    rows: int,
    scores: Scores | None = None,
) -> Calibration:
    """Outputs that are not logits are measured by their `scores`."""
    shape = source.shape
    count = min(len(source), FIRST_IMAGES)
    copies = math.ceil(PROBES / count)
    generator = torch.Generator().manual_seed(seed)
    # As bits, so that only one batch of probes exists at a time.
    bits = np.empty((copies, count, math.ceil(shape.numel() / 8)), np.uint8)
    for copy, index in np.ndindex(copies, count):
        draw = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
        bits[copy, index] = np.packbits(draw.numpy())

    def batches() -> Iterator[tuple[list[int], Tensor]]:
        return ((ids, clean.to(device)) for ids, clean in source.batches(range(count), rows))

    def probes(ids: list[int], clean: Tensor) -> Iterator[Tensor]:
        for packed in bits[:, ids]:
            ones = torch.from_numpy(np.unpackbits(packed, 1, shape.numel())).view(clean.shape)
            yield threat.probes(clean, 2 * ones.to(device, torch.int8) - 1)

    first = source.read([0]).to(device)
    calibrator = Calibrator(model, classes, first[0], scores, images=count, copies=copies)
    for ids, clean in batches():
        calibrator.compare(ids, clean, probes(ids, clean))
    seen = calibrator.seen()

    tap = calibrator.unsquashed(seen, lambda: (clean for _, clean in batches()))
    logits = seen[tap].float()
    before, after = logits[:count].repeat(copies, 1), logits[count:]
    if stretch := None if scores else best_stretch(before, after):
        before, after = stretch(before), stretch(after)

    smoothing = Smoothing(classes, calibrator.scales(), tap, stretch)
    # Away from the range's ends and from ties, where the true slope is a convention.
    jitter = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
    low, high = threat.limits(first)
    inside = next(probes([0], first)).lerp(low + (high - low) * jitter, 0.05)[0]
    if smoothing.scales and not calibrator.softens(smoothing, inside):
        smoothing = replace(smoothing, scales=())
    changes = (after - before).nan_to_num(0, 0, 0).numpy()
    return Calibration(smoothing, changes, calibrator.passes, threat.eps)


def with_surrogate(own: Calibration, surrogate: Calibration) -> tuple[Calibration, float]:
    """The model's, with the surrogate's activations; and the factor between their logits."""
    ours, theirs = (np.sqrt(np.square(found.changes).mean()) for found in (own, surrogate))
    factor = float(ours / theirs) if ours > 0 and theirs > 0 else 1.0
    return own._replace(smoothing=replace(own.smoothing, scales=surrogate.smoothing.scales)), factor
