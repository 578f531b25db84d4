"""Every projection is a search for one threshold per row, here by bisection, with no sort."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_PULL, LEAST_PEAK = 1e37, 1e-37  # so that dividing by the peak stays within float32
TOP = 0x7E000000  # the bits of a float above any pull


class Fit(NamedTuple):
    """A kind of projection. A pixel's pull a is the size of its wanted move, and its room c the
    distance to the end of the pixel range. Both functions rise with the threshold t."""

    size: Callable[[Tensor, Tensor, Tensor], Tensor]  # of (t, a, c)
    cost: Callable[[Tensor, Tensor], Tensor]  # of (size, a)
    is_negative: bool = False  # t runs up to 0, not up from it


def strongest(t: Tensor, a: Tensor, c: Tensor) -> Tensor:
    return c * (a >= -t.clamp(max=-LEAST_PEAK))


L2_BALL = Fit(lambda t, a, c: (t.clamp(max=1) * a).minimum(c), lambda size, a: size * size)
L1_BALL = Fit(lambda t, a, c: (a + t).clamp(min=0).minimum(c), lambda size, a: size, True)
LARGEST = Fit(strongest, lambda size, a: size, True)
LINF_PLANE = Fit(lambda t, a, c: t.minimum(c) * (a > 0), torch.mul)
L2_PLANE = Fit(lambda t, a, c: (t * a).minimum(c), torch.mul)
L1_PLANE = Fit(strongest, torch.mul, True)


def total(terms: Tensor) -> Tensor:
    return terms.sum(1, keepdim=True, dtype=torch.float64)


def peak_of(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True)


def fit(kind: Fit, pull: Tensor, room: Tensor, budget: Tensor) -> Tensor:
    """Each pixel's size, such that a row's costs add up to its budget, or less if room runs out."""
    a = pull.abs()

    def sizes(place: Tensor) -> Tensor:  # floats order as their bits do
        t = (TOP - place if kind.is_negative else place).view(torch.float32)
        return kind.size(-t if kind.is_negative else t, a, room)

    low = torch.zeros_like(budget, dtype=torch.int32)
    for bit in reversed(range(31)):
        trial = low + (TOP - low).clamp_(max=2**bit)
        low = torch.where(total(kind.cost(sizes(trial), a)) <= budget, trial, low)
    # No float lies between the two, so the pixels that tie share what is left.
    below, above = sizes(low), sizes((low + 1).clamp_(max=TOP))
    least, most = total(kind.cost(below, a)), total(kind.cost(above, a))
    share = ((budget - least) / (most - least)).where(most > budget, 0).float()
    return (below + share * (above - below)).where(budget > 1e-30, 0)
