"""Finds the logits in what a model returns."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.data.sources import Source
from robfast.model.squash import keeps_order

Place = int | str | None  # in the output: an index, a key or an attribute, or None for all of it

VOTERS = 32  # images between two counts of the vote
CLEAR_EARLY, CLEAR_AT_THE_END = 4, 2  # standard deviations of a sign test
PROBABILITY_SAMPLES = 128  # on which a logit would surely have left [0, 1]
MASK_GAP, LEAST_MASK = 100, 1000  # a mask is so many times any logit, and at least so large


class Head(NamedTuple):
    place: Place = None
    lone: Literal["logit", "probability"] | None = None  # class 1's, from a binary classifier
    masked_below: float | None = None  # under the highest logit

    def part(self, output: Any) -> Any:
        if self.place is not None:
            is_attribute = isinstance(self.place, str) and not isinstance(output, Mapping)
            output = getattr(output, str(self.place)) if is_attribute else output[self.place]
        part = torch.as_tensor(output) if isinstance(output, np.ndarray) else output
        if isinstance(part, Tensor) and part.ndim not in (0, 2):
            row = part.shape[1:]
            return part.reshape(len(part), -1) if row.numel() == max(row, default=1) else part
        return part

    def logits(self, output: Any) -> Any:
        part = self.part(output)
        if self.lone:  # a tie goes to class 0, as under `p > 0.5`
            return torch.cat(
                [1 - part if self.lone == "probability" else part.new_zeros(part.shape), part], 1
            )
        if self.masked_below is not None:  # so that a mask sets no scale
            is_masked = part < part.detach().amax(1, keepdim=True) + self.masked_below
            return part.masked_fill(is_masked, -math.inf)
        return part

    def __str__(self) -> str:
        name = "output" if self.place is None else f"output[{self.place!r}]"
        return f"{name}, as the {self.lone} of class 1" if self.lone else name


def is_scores(part: object) -> bool:
    return isinstance(part, Tensor) and part.ndim == 2 and part.is_floating_point()


def heads_of(output: Any) -> list[Head]:
    if "logits" in output if isinstance(output, Mapping) else hasattr(output, "logits"):
        return [Head("logits")]
    if not isinstance(output, Mapping | tuple | list):
        return [Head()]
    places = output if isinstance(output, Mapping) else range(len(output))
    return [head for head in map(Head, places) if is_scores(head.part(output))] or [Head()]


def with_mask(head: Head, logits: Tensor) -> Head:
    """If some classes are shut out by a huge negative number."""
    values = logits[logits.isfinite()].double()
    sizes = values.abs().sort().values
    jumps = (sizes[1:] >= LEAST_MASK) & (sizes[1:] > MASK_GAP * sizes[:-1])
    masks = sizes[1:][jumps & (sizes[1:] > MASK_GAP * logits.topk(2).values.abs().max())]
    return head._replace(masked_below=-masks[0].item() / 2) if len(masks) else head


class HeadFinder(NamedTuple):
    run: Callable[[Tensor], object]
    source: Source
    rows: int

    def outputs(self, count: int) -> Iterator[tuple[object, Tensor]]:
        """With their labels. The images are in no order, since data is often sorted by class."""
        order = torch.randperm(len(self.source), generator=torch.Generator().manual_seed(0))
        for ids, images in self.source.batches(order[:count].tolist(), self.rows):
            yield self.run(images), self.source.labels[ids]

    def reading(self, head: Head, output: object) -> Head:
        """Of a head with one number for each image."""
        if not is_scores(part := head.part(output)) or part.shape[1] > 1:
            return head
        parts = (head.part(found) for found, _ in self.outputs(PROBABILITY_SAMPLES))
        is_probability = all(((p >= 0) & (p <= 1)).all() for p in parts)
        return head._replace(lone="probability" if is_probability else "logit")

    def candidates(self, heads: list[Head], output: object) -> list[Head]:
        """Those with a logit for every label, if any has."""
        if len(heads) > 1:
            highest = int(self.source.labels.max())
            heads = [h for h in heads if max(h.part(output).shape[1], 2) > highest] or heads[:1]
        return [self.reading(head, output) for head in heads]

    def best(self, heads: list[Head]) -> Head:
        """The one that clearly matches the labels best."""
        wins, count = torch.zeros(len(heads), len(heads)), 0  # row right, and column wrong
        echoes = {
            (i, j) for j, head in enumerate(heads) for i in range(j) if isinstance(head.place, int)
        }
        for output, labels in self.outputs(len(self.source)):
            logits = [head.logits(output).cpu() for head in heads]
            # A later head of a tuple that ranks as an earlier one does is its softmax, or the like.
            echoes = {
                (i, j)
                for i, j in echoes
                if logits[i].shape == logits[j].shape and keeps_order(logits[i], logits[j])
            }
            right = torch.stack([part.argmax(1) == labels for part in logits]).float()
            wins, count = wins + right @ (1 - right).T, count + len(labels)
            first = int((wins - wins.T).sum(1).argmax())
            leads = ((wins - wins.T) / (wins + wins.T).clamp(min=1).sqrt())[first].tolist()
            rivals = {
                j: lead for j, lead in enumerate(leads) if j != first and (first, j) not in echoes
            }
            if count >= VOTERS and all(lead >= CLEAR_EARLY for lead in rivals.values()):
                break
        if close := [heads[j] for j, lead in rivals.items() if lead < CLEAR_AT_THE_END]:
            raise InputError(
                f"the model's logits may be its {heads[first].place!r} or its {close[0].place!r} "
                f"output, which match the labels of {count} images about equally; return the one "
                "you mean alone, or under the key 'logits'"
            )
        return heads[first]
