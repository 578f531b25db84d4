"""Soft forms of `topk`, `sort` and `argmax`: how nearly each value is among the chosen ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from robfast.model.stand_ins import soft_step

SORTS = "sort", "argsort"
SINGLE_CHOICES = "argmax", "argmin", "max", "min"
RANKINGS = ("topk", *SORTS, *SINGLE_CHOICES)


class Ranking(NamedTuple):
    """The `indices` are those of the `chosen` highest `merits` along an axis."""

    indices: Tensor
    values: Tensor  # as the model ranked them
    sign: int  # −1 if it chose the lowest
    axis: int
    chosen: int

    @property
    def merits(self) -> Tensor:
        return self.sign * self.values

    def with_indices(self, indices: Tensor, part: Any = None) -> "Ranking":
        """After a reshape, or the `part` of the indices that a slice took."""
        rows = self.values.numel() // self.values.shape[self.axis]
        parts = part if isinstance(part, tuple) else (part,)
        takes_the_end = any(isinstance(p, slice) and p.start and p.stop is None for p in parts)
        sign = -self.sign if takes_the_end else self.sign
        return self._replace(indices=indices, sign=sign, chosen=max(indices.numel() // rows, 1))

    def membership(self, width: float) -> Tensor:
        """From 0 to 1 for each value, as it passes the last that was chosen."""
        merits = self.merits
        if self.chosen == 1:
            spread = merits.detach().nan_to_num(0, 0, 0).std(self.axis, keepdim=True)
            return (merits / (width * spread + 1e-12)).softmax(self.axis)
        last_chosen = merits.shape[self.axis] - self.chosen + 1
        return soft_step(merits - merits.kthvalue(last_chosen, self.axis, True).values, width)


def ranking_of(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Ranking | None:
    """Of a call that gave indices along one axis."""
    values = args[0]
    indices = result[1] if isinstance(result, tuple) else result
    if not values.is_floating_point() or indices.is_floating_point():
        return None

    def argument(position: int, keyword: str, default: Any) -> Any:
        return args[position] if len(args) > position else kwargs.get(keyword, default)

    if name == "topk":
        axis = argument(2, "dim", -1)
        takes_highest = argument(3, "largest", True)
    elif name in SORTS:
        axis = argument(1, "dim", -1)
        takes_highest = argument(2, "descending", False)
    else:
        axis = argument(1, "dim", kwargs.get("axis"))
        takes_highest = name.endswith("max")
    if not isinstance(axis, int) or values.ndim < 2 or axis % values.ndim == 0:
        return None
    sign = 1 if takes_highest else -1
    return Ranking(indices, values, sign, axis % values.ndim, 1).with_indices(indices)


def soft_writing(ranking: Ranking, width: float, before: Tensor, written: Any) -> Tensor | None:
    """Stands for writing at the chosen places, by `scatter` or an assignment."""
    if before.numel() != ranking.values.numel():
        return None
    if isinstance(written, Tensor) and written.requires_grad:  # the chosen values themselves
        written = ranking.values.reshape(before.shape)
    elif isinstance(written, Tensor):
        written = written.float().mean()
    membership = ranking.membership(width).reshape(before.shape)
    before = before.to(membership)
    stand_in: Tensor = before + membership * (written - before)
    return stand_in


def soft_one_hot(ranking: Ranking, width: float, shape: torch.Size) -> Tensor | None:
    membership = ranking.membership(width).movedim(ranking.axis, -1)
    return membership.reshape(shape) if membership.numel() == shape.numel() else None
