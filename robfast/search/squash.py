"""Logits from before a model's last softmax or sigmoid, which is called its squash here.

Behind a sigmoid or a softmax, a margin's gradient follows whichever class is least saturated. So
the search takes the tensor from before the squash, or else stretches the outputs at their bounds.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robfast.core.losses import LEAST_PROBABILITY
from robfast.core.verdict import without_masks

LEAST_STRETCH_GAIN = 0.1  # in unevenness


class Tap(NamedTuple):
    """A place in a forward pass: a function's nth result that has a column for each class."""

    function: Any
    nth: int
    period: int  # of such results, if the model works through its batch in parts


class Tapping(TorchFunctionMode):
    """Keeps every such result. At the tap `rotated`, the classes trade places."""

    def __init__(self, classes: int, rotated: Tap | None = None) -> None:
        super().__init__()
        self.classes, self.rotated = classes, rotated
        self.results: list[tuple[Any, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.ndim):
            return result
        row = result.shape[1:]
        is_lone = self.classes == 2 and row.numel() == 1  # a binary classifier's one logit
        if not (is_lone or row[:1] == (row.numel(),) == (self.classes,)):
            return result
        tap = self.rotated
        if tap and func == tap.function and len(self.results_of(func)) % tap.period == tap.nth:
            result = -result if is_lone else result.roll(1, 1)
        scores = result.reshape(len(result), row.numel())
        # A copy, since the squash may work in place.
        self.results.append((func, torch.cat([-scores, scores], 1) if is_lone else scores.clone()))
        return result

    def results_of(self, function: Any) -> list[Tensor]:
        return [result for maker, result in self.results if maker == function]

    def taps(self) -> list[Tap]:
        """In order, after a pass over one image."""
        makers = [maker for maker, _ in self.results]
        return [Tap(f, makers[:i].count(f), makers.count(f)) for i, f in enumerate(makers)]

    def at(self, tap: Tap, rows: int) -> Tensor | None:
        parts = self.results_of(tap.function)[tap.nth :: tap.period]
        # A lone image may have been doubled.
        fits = parts and rows in (1, sum([len(part) for part in parts]))
        return torch.cat(parts)[:rows] if fits else None


class Stretch(NamedTuple):
    """Sends the bounds that outputs crowd against to infinity: log, logit and their kind."""

    low: float
    high: float | None

    def __call__(self, outputs: Tensor) -> Tensor:
        scores = (outputs - self.low).clamp(min=LEAST_PROBABILITY).log()
        if self.high is None:
            return scores
        return scores - (self.high - outputs).clamp(min=torch.finfo(torch.float32).eps / 4).log()


def is_affine(before: Tensor, after: Tensor) -> bool:
    """Whether all margins are multiplied by one factor, as by a temperature or a log-softmax."""
    finite = (without_masks(z.double()).nan_to_num(0, 0, 0) for z in (before, after))
    before, after = ((z - z.mean(1, keepdim=True)).flatten() for z in finite)
    return bool(before @ after > (1 - 1e-6) * before.norm() * after.norm())


def unevenness(clean: Tensor, noisy: Tensor) -> float:
    """How many e-folds apart the changes under noise are. Gaussian ones have 1.11."""
    changes = (noisy - clean).abs()
    changes = changes[changes.isfinite() & (changes > 0)]
    return changes.log().std().item() if len(changes) > 1 else torch.inf


def best_stretch(clean: Tensor, noisy: Tensor) -> Stretch | None:
    """Noise moves logits alike at every level, and squashed outputs far less near their bounds."""
    outputs = torch.cat([clean, noisy])
    lowest, highest = outputs.aminmax()
    sums = outputs.sum(1)
    if lowest >= 0 and sums.max() < 1.01 * sums.min() and outputs.max() > 1.5 * outputs.mean():
        return Stretch(0.0, None)  # shares of a fixed total, such as probabilities or votes
    lows = [low for low in (0.0, -1.0) if low <= lowest][:1]
    highs = [None, 1.0] if highest <= 1 else [None]
    stretches = [Stretch(low, high) for low in lows for high in highs]
    uneven = {stretch: unevenness(stretch(clean), stretch(noisy)) for stretch in stretches}
    best = min(uneven, key=uneven.__getitem__, default=None)
    return best if best and uneven[best] < unevenness(clean, noisy) - LEAST_STRETCH_GAIN else None
