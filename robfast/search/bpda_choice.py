"""Chooses where to apply BPDA, by a short attack on the job's first images."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from robfast.core import losses
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.model.adapter import Adapter
from robfast.model.batching import is_out_of_memory
from robfast.model.bpda import THRESHOLDS, Bridges, Bridging, Site
from robfast.model.independence import differ
from robfast.model.passes import Losses, forward_pass, gradient_pass
from robfast.model.probing import FAILURES

WIDTHS = 0.3, 0.1, 1.0  # of a threshold's stand-in; the first is tried first
STEPS = 1.0, 0.7, 0.4, 0.2  # in units of the typical change
CLEAR_LEAD = 0.01  # in the margin gained: less may be chance
MOST_TRIED_ALONE = 12  # with more sites, those of one operation are tried together


class BridgeChooser:
    def __init__(
        self,
        adapter: Adapter,
        comparable: Callable[[Model], Model],
        images: Tensor,
        threat: Threat,
        rows: int,
    ) -> None:
        """`comparable` gives a random model the same draws in each call."""
        self.adapter = adapter
        self.comparable = comparable
        self.plain = comparable(adapter)
        self.threat = threat
        self.batches = torch.split(images, rows)
        self.first = images[:1]
        self.passes = Passes(forwards=1)
        with torch.no_grad():
            self.first_logits = self.plain(self.first.clone()).float().clone()

    def slope(self, model: Model) -> Tensor | None:
        """At the first image. None if the bridges break the model, or change its output."""
        self.passes.add(1, 1)
        label = self.first_logits.argmax(1)
        try:
            climbed = Losses([(losses.margin, 1)], label, label)
            logits, _, backward = gradient_pass(self.comparable(model), self.first.clone(), climbed)
            slope = backward()
        except FAILURES as error:
            if is_out_of_memory(error):
                raise
            return None
        return None if differ(logits, self.first_logits) or not slope.isfinite().all() else slope

    def gains(self, bridges: Bridges) -> Tensor:
        """How far a few sign steps lower each image's margin."""
        gains = []
        model = self.comparable(self.adapter.with_bridges(bridges))
        change = self.threat.typical_change(self.first.shape[1:])
        for clean in self.batches:
            with torch.no_grad():
                labels = self.plain(clean.clone()).argmax(1)
            climbed = Losses([(losses.margin, len(clean))], labels, labels)
            x = clean
            direction = torch.zeros_like(clean)
            seen = []
            for size in STEPS:
                _, loss, backward = gradient_pass(model, x.clone(), climbed)
                direction = 0.5 * direction + backward().nan_to_num(0, 0, 0)
                move = (x - clean + size * change * direction.sign()) / change
                x = (clean + change * move.clamp(-1, 1)).clamp(*self.threat.limits(clean))
                seen.append(loss)
            seen.append(forward_pass(model, x, climbed)[1])
            gains.append(torch.stack(seen).amax(0) - seen[0])
            self.passes.add((len(STEPS) + 2) * len(x), len(STEPS) * len(x))
        return torch.cat(gains).nan_to_num(0, 0, 0)

    def choose(self) -> Bridges:
        """Starts with every site bridged, since two in a row hide each other."""
        everywhere = Bridging({}, WIDTHS[0])
        slope = self.slope(lambda images: self.adapter.bridged(images, everywhere))
        if are_same(slope, self.slope(self.adapter)) or not everywhere.met:
            return {}
        best: Bridges = dict.fromkeys(everywhere.met, WIDTHS[0])
        gains = None if slope is None else self.gains(best)
        for group, width in changes(list(best)):
            if group[0] not in best:
                continue
            widths = {site: width if site in group else old for site, old in best.items()}
            bridges = {site: new for site, new in widths.items() if new}
            new_slope = self.slope(self.adapter.with_bridges(bridges))
            if new_slope is None:
                continue
            if are_same(slope, new_slope):  # so that bridge did nothing
                best = bridges
                continue
            new_gains = self.gains(bridges)
            if is_stronger(new_gains, gains):
                best = bridges
                slope = new_slope
                gains = new_gains
        if gains is None or not best:
            return {}
        return best if is_stronger(gains, self.gains({})) else {}


def changes(sites: list[Site]) -> Iterator[tuple[list[Site], float]]:
    """Sites, and another width to try for them. 0 leaves them unbridged."""
    groups = [[site] for site in sites]
    if len(sites) > MOST_TRIED_ALONE:
        groups = [list(same) for _, same in groupby(sorted(sites), attrgetter("operation"))]
    for group in groups:
        yield group, 0
        if group[0].operation in THRESHOLDS:
            for width in WIDTHS[1:]:
                yield group, width


def are_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and bool((a - b).norm() < 0.01 * a.norm())


def is_stronger(gains: Tensor, than: Tensor | None) -> bool:
    """By the mean relative difference, so that each image counts equally."""
    return than is None or bool(
        ((gains - than) / (gains + than)).nan_to_num(0).mean() > CLEAR_LEAD / 2
    )
