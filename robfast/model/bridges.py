"""Chooses which gaps to bridge, by a short attack on the job's first images."""

import copy
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import cast

import torch
from torch import Tensor

from robfast.core import losses
from robfast.core.record import Passes
from robfast.core.threat import Bounds
from robfast.core.verdict import Model
from robfast.model.adapter import Adapter
from robfast.model.batching import is_out_of_memory
from robfast.model.gaps import Bridges, Bridging, Gap
from robfast.model.independence import differ
from robfast.model.interface import FAILURES
from robfast.model.passes import Objective, forward_pass, gradient_pass
from robfast.model.stand_ins import LEADS

WIDTHS = 0.3, 0.1, 1.0  # of a threshold's stand-in; the first is tried first
STEPS = 1.0, 0.7, 0.4, 0.2  # in units of the typical change
CLEAR_LEAD = 0.01  # in the margin gained: less may be chance
MOST_TRIED_ALONE = 12  # with more gaps, those of one operation are tried together


class Bridged:
    def __init__(self, adapter: Adapter, bridges: Bridges, otherwise: float | None = None) -> None:
        self.plain, self.open = adapter, copy.copy(adapter)
        self.open.detaches = False
        self.bridges, self.otherwise = bridges, otherwise
        self.met: dict[Gap, None] = {}

    def __call__(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and (self.bridges or self.otherwise)):
            return cast(Tensor, self.plain(images))
        with (bridging := Bridging(self.bridges, self.otherwise)):
            self.met = bridging.met
            logits: Tensor = bridging.came_back(self.open(images))
        return logits


class Chooser:
    def __init__(
        self,
        adapter: Adapter,
        comparable: Callable[[Model], Model],
        images: Tensor,
        change: float,
        bounds: Bounds,
        rows: int,
    ) -> None:
        """`comparable` gives a random model the same draws in each call."""
        self.comparable, self.plain = comparable, comparable(adapter)
        self.adapter, self.batches = adapter, torch.split(images, rows)
        self.change, self.bounds, self.passes = change, bounds, Passes()
        self.first = images[:1]
        with torch.no_grad():
            self.first_logits = self.plain(self.first.clone()).float().clone()
        self.passes = self.passes.plus(1, 0)

    def slope(self, model: Bridged) -> Tensor | None:
        """At the first image. None if these bridges break the model, or change its output."""
        self.passes, label = self.passes.plus(1, 1), self.first_logits.argmax(1)
        try:
            goal = Objective([(losses.margin, 1)], label, label)
            logits, _, backward = gradient_pass(self.comparable(model), self.first.clone(), goal)
            slope = backward()
        except FAILURES as error:
            if is_out_of_memory(error):
                raise
            return None
        return None if differ(logits, self.first_logits) or not slope.isfinite().all() else slope

    def gains(self, bridged: Bridged) -> Tensor:
        """How far a few sign steps lower each image's margin."""
        gains, model = [], self.comparable(bridged)
        for clean in self.batches:
            with torch.no_grad():
                labels = self.plain(clean.clone()).argmax(1)
            goal, x = Objective([(losses.margin, len(clean))], labels, labels), clean
            direction, seen = torch.zeros_like(clean), []
            for size in STEPS:
                _, loss, backward = gradient_pass(model, x.clone(), goal)
                direction = 0.5 * direction + backward().nan_to_num(0, 0, 0)
                move = (x - clean + size * self.change * direction.sign()) / self.change
                x = (clean + self.change * move.clamp(-1, 1)).clamp(*self.bounds.in_float32)
                seen.append(loss)
            seen.append(forward_pass(model, x, goal)[1])
            gains.append(torch.stack(seen).amax(0) - seen[0])
            self.passes = self.passes.plus((len(STEPS) + 2) * len(x), len(STEPS) * len(x))
        return torch.cat(gains).nan_to_num(0, 0, 0)

    def choose(self) -> Bridges:
        """Starts with every gap bridged, since gaps in a row hide each other."""
        everything = Bridged(self.adapter, {}, WIDTHS[0])
        slope, as_given = self.slope(everything), self.slope(Bridged(self.adapter, {}))
        if not everything.met or are_same(slope, as_given):
            return {}
        best: Bridges = dict.fromkeys(everything.met, WIDTHS[0])
        gains = None if slope is None else self.gains(Bridged(self.adapter, best))
        for group, width in changes(list(best)):
            if group[0] not in best:
                continue
            kept = {gap: width if gap in group else old for gap, old in best.items()}
            model = Bridged(self.adapter, {gap: new for gap, new in kept.items() if new})
            if (new_slope := self.slope(model)) is None:
                continue
            if are_same(slope, new_slope):  # so the gap was of no account
                best = model.bridges
            elif is_stronger(new_gains := self.gains(model), gains):
                best, slope, gains = model.bridges, new_slope, new_gains
        if gains is None or not best:
            return {}
        return best if is_stronger(gains, self.gains(Bridged(self.adapter, {}))) else {}


def changes(gaps: list[Gap]) -> Iterator[tuple[list[Gap], float]]:
    """Gaps, and another width to try for them. 0 leaves them open."""
    by_operation = groupby(sorted(gaps), attrgetter("operation"))
    is_few = len(gaps) <= MOST_TRIED_ALONE
    for group in [[gap] for gap in gaps] if is_few else [[*same] for _, same in by_operation]:
        for width in (0, *WIDTHS[1:]) if group[0].operation in LEADS else (0,):
            yield group, width


def are_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and bool((a - b).norm() < 0.01 * a.norm())


def is_stronger(gains: Tensor, than: Tensor | None) -> bool:
    """Each image has an equal say."""
    return than is None or bool(
        ((gains - than) / (gains + than)).nan_to_num(0).mean() > CLEAR_LEAD / 2
    )
