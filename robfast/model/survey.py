"""Measures a model under ±ε noise on the job's first images, whichever samples are still to do:
how far each kink's input moves, whether the outputs are squashed, and how far each class moves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.core.threat import Threat
from robfast.data.sources import Source
from robfast.model.kinks import KinkInputs, Scales
from robfast.model.squash import Tap, Tapping, best_stretch, is_affine, keeps_order
from robfast.model.view import View

IMAGES = 16
PROBES = 64  # they give a class's slope to within a tenth

Look: TypeAlias = dict[Tap | None, Tensor]  # what is at each tap, and the outputs under None


class Survey(NamedTuple):
    view: View
    changes: NDArray[np.float32]  # of the scores: a row for each probe
    forwards: int
    backwards: int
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


class Surveyor:
    def __init__(self, model: Callable[[Tensor], Tensor], classes: int, image: Tensor) -> None:
        self.model, self.classes = model, classes
        self.forwards = self.backwards = 0
        kinks: list[None] = []
        self.taps = self.watch(image[None], lambda _: kinks.append(None))[1].taps()
        # For each kink, the mean square change of each image's channels; None if it has no such.
        self.squares: list[list[Tensor] | None] = [[] for _ in kinks]

    def watch(
        self, images: Tensor, take: Callable[[Tensor], None], rotated: Tap | None = None
    ) -> tuple[Tensor, Tapping]:
        self.forwards += len(images)
        with torch.no_grad(), KinkInputs(take), Tapping(self.classes, rotated) as tapping:
            return self.model(images.clone()), tapping

    def look(self, images: Tensor, take: Callable[[Tensor], None]) -> Look:
        outputs, tapping = self.watch(images, take)
        found = [*((tap, tapping.at(tap, len(images))) for tap in self.taps), (None, outputs)]
        return {tap: rows.to("cpu", copy=True) for tap, rows in found if rows is not None}

    def compare(self, clean: Tensor, draws: Tensor) -> list[Look]:
        """Looks at a batch, then at each noisy draw of it, and notes how its kinks' inputs move."""
        inputs: list[Tensor] = []
        squares: list[Tensor | None] = []

        def measure(x: Tensor) -> None:
            before = inputs[len(squares)] if len(squares) < len(inputs) else None
            if before is None or x.shape != before.shape or x.ndim < 2:
                squares.append(None)
            else:
                squares.append((x.float() - before).square_()[..., None].flatten(2).mean(2))

        looks = [self.look(clean, lambda x: inputs.append(x.clone()))]
        for noisy in draws:
            looks.append(self.look(noisy, measure))
            for kink, known in enumerate(self.squares):
                parts = [part for part in squares[kink :: len(self.squares)] if part is not None]
                has_rows = parts and len(clean) in (1, sum(map(len, parts)))
                self.squares[kink] = known + parts if has_rows and known is not None else None
            squares.clear()
        return looks

    def scales(self) -> Scales:
        def scale(parts: list[Tensor] | None) -> Tensor | None:
            if not parts or len({part.shape[1] for part in parts}) > 1:
                return None
            # Rounded, to forget the order of the sum, which follows the batch size.
            return torch.cat(parts).double().mean(0).sqrt().nan_to_num(0, 0).bfloat16().float()

        scales = list(map(scale, self.squares))
        return scales if any(scale is not None for scale in scales) else ()

    def follows(self, tap: Tap, batches: Sequence[Tensor], outputs: Tensor) -> bool:
        """Whether the outputs come from this tap alone: rotate its classes, and they rotate too."""
        rotated = torch.cat([self.watch(batch, lambda _: None, tap)[0].cpu() for batch in batches])
        return is_affine(outputs[: len(rotated)].roll(1, 1), rotated)

    def unsquashed(self, seen: Look, batches: Sequence[Tensor]) -> Tap | None:
        """The earliest tap that orders the classes, unless the outputs are as good."""
        outputs = seen[None]
        for tap, scores in seen.items():
            if tap is not None and keeps_order(scores, outputs):
                if is_affine(scores, outputs):
                    return None
                if self.follows(tap, batches, outputs):
                    return tap
        return None

    def gradient(self, view: View, image: Tensor, width: float) -> Tensor:
        self.forwards += 1
        with torch.enable_grad():
            x = image[None].clone().requires_grad_()
            scores = view.run(self.model, x, x.new_full((1,), width))[0, -self.classes :]
            self.backwards += scores.requires_grad
            return torch.autograd.grad(scores.topk(2).values.diff().sum(), x)[0]

    def softens(self, view: View, image: Tensor) -> bool:
        """Soft slopes may meet an infinite one that a kink hid, or a recomputed forward pass."""
        with suppress(RuntimeError):
            true = self.gradient(replace(view, scales=()), image, 0)
            hard, soft = (self.gradient(view, image, width) for width in (0, 1))
            return bool((hard - true).norm() <= 0.02 * true.norm() and soft.isfinite().all())
        return False


def survey(
    model: Callable[[Tensor], Tensor],
    source: Source,
    classes: int,
    threat: Threat,
    seed: int,
    device: torch.device,
    rows: int,
) -> Survey:
    clean = source.read(range(len(source))[:IMAGES]).to(device)
    shape, generator = (-(-PROBES // len(clean)), *clean.shape), torch.Generator().manual_seed(seed)
    signs = 2 * torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu") - 1
    draws = (clean + threat.typical_change(source.shape.numel()) * signs.to(device)).clamp_(
        *threat.bounds.in_float32
    )

    surveyor, batches = Surveyor(model, classes, clean[0]), torch.split(clean, rows)
    by_batch = map(surveyor.compare, batches, torch.split(draws, rows, 1))
    looks = [look for same_draw in zip(*by_batch, strict=True) for look in same_draw]
    always = [tap for tap in looks[0] if all(tap in look for look in looks)]
    seen = {tap: torch.cat([look[tap] for look in looks]) for tap in always}

    tap = surveyor.unsquashed(seen, batches)
    scores = seen[tap].float()
    before, after = scores[: len(clean)].repeat(len(draws), 1), scores[len(clean) :]
    if stretch := best_stretch(before, after):
        before, after = stretch(before), stretch(after)

    view = View(classes, surveyor.scales(), tap, stretch)
    # Off the range's ends and off ties, where the true slope is a convention.
    jitter = torch.rand(source.shape, generator=generator, dtype=torch.float32, device="cpu")
    inside = draws[0, 0].lerp(source.bounds.low + source.bounds.span * jitter.to(device), 0.05)
    if view.scales and not surveyor.softens(view, inside):
        view = replace(view, scales=())
    changes = (after - before).nan_to_num(0, 0, 0).numpy()
    return Survey(view, changes, surveyor.forwards, surveyor.backwards, threat.eps)
