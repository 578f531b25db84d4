"""Finds the logits in what a model returns."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.threat import Threat
from robfast.data.sources import Source
from robfast.model.squash import keeps_order

Place = int | str | None  # in the output: an index, a key or an attribute, or None for all of it

OUTPUT_NAMES = "logits", "out", "image_embeds", "pooler_output"
ENCODER_NAMES = "image_embeds", "pooler_output", "last_hidden_state"
VOTERS = 32  # images between two counts of the vote
CLEAR_EARLY, CLEAR_AT_THE_END = 4, 2  # standard deviations of a sign test
PROBABILITY_SAMPLES, NOISE_IMAGES = 128, 8  # on which a logit would surely have left [0, 1]


class Head(NamedTuple):
    place: Place = None
    lone: Literal["logit", "probability"] | None = None  # class 1's, from a binary classifier
    has_classes: bool = True  # if not, the output may have any shape, and is flattened
    classes: int = 0  # if it has any, only the chosen class is seen, as a one-hot row

    def part(self, output: Any) -> Any:
        if self.place is not None:
            is_attribute = isinstance(self.place, str) and not isinstance(output, Mapping)
            output = getattr(output, str(self.place)) if is_attribute else output[self.place]
        part = torch.as_tensor(output, device="cpu") if isinstance(output, np.ndarray) else output
        if self.has_classes and isinstance(part, Tensor) and part.ndim not in (0, 2):
            row = part.shape[1:]
            return (
                part.reshape(len(part), row.numel()) if row.numel() == max(row, default=1) else part
            )
        return part

    def logits(self, output: Any) -> Any:
        if self.classes:
            rows = self._replace(classes=0).logits(output)
            chosen = rows.argmax(1) if rows.shape[1] > 1 else rows.flatten().long()
            chosen = chosen.where((chosen >= 0) & (chosen < self.classes), self.classes - 1)
            return torch.nn.functional.one_hot(chosen, self.classes).float()
        part = self.part(output)
        if not self.has_classes:
            return part.reshape(len(part), -1) if isinstance(part, Tensor) and part.ndim else part
        if self.lone:  # a tie goes to class 0, as under `p > 0.5`
            return torch.cat(
                [1 - part if self.lone == "probability" else part.new_zeros(part.shape), part], 1
            )
        return part

    def __str__(self) -> str:
        name = "output" if self.place is None else f"output[{self.place!r}]"
        return f"{name}, as the {self.lone} of class 1" if self.lone else name


def is_scores(part: object, rows: int) -> bool:
    if not (isinstance(part, Tensor) and part.is_floating_point()):
        return False
    return part.ndim == 2 and len(part) == rows and part.numel() > 0


def heads_of(output: Any, rows: int) -> list[Head]:
    if "logits" in output if isinstance(output, Mapping) else hasattr(output, "logits"):
        return [Head("logits")]
    if not isinstance(output, Mapping | tuple | list):
        return [Head()]
    if isinstance(output, Mapping) and set(output) <= {
        *ENCODER_NAMES,
        "hidden_states",
        "attentions",
    }:
        raise InputError('the model is an encoder, with no logits; use task="embedding" (--task)')
    if isinstance(output, Mapping) and getattr(output.get("out"), "ndim", 0) == 4:
        return [Head("out")]
    places = output if isinstance(output, Mapping) else range(len(output))
    return [head for head in map(Head, places) if is_scores(head.part(output), rows)] or [Head()]


def plain_head(output: Any) -> Head | None:
    """Of a model that is no classifier. None if it has several outputs."""
    if isinstance(output, Tensor | np.ndarray):
        return Head(has_classes=False)
    for name in OUTPUT_NAMES:
        if name in output if isinstance(output, Mapping) else hasattr(output, name):
            return Head(name, has_classes=False)
    if isinstance(output, Mapping | tuple | list) and len(output) == 1:
        return Head(next(iter(output)) if isinstance(output, Mapping) else 0, has_classes=False)
    return None


class HeadFinder(NamedTuple):
    run: Callable[[Tensor], object]
    source: Source
    threat: Threat
    rows: int

    def outputs(self, count: int) -> Iterator[tuple[object, Tensor]]:
        """With their labels. The images are in no order, since data is often sorted by class."""
        order = torch.randperm(
            len(self.source), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        for ids, images in self.source.batches(order[:count].tolist(), self.rows):
            yield self.run(images), self.source.labels[ids]

    def reading(self, head: Head, output: object) -> Head:
        """Of a head with one number for each image."""
        if not is_scores(part := head.part(output), self.rows) or part.shape[1] > 1:
            return head
        low, high = self.threat.limits(self.source.read([0]).cpu())
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(NOISE_IMAGES, *self.source.shape, generator=generator, device="cpu")
        outputs = chain(
            (found for found, _ in self.outputs(PROBABILITY_SAMPLES)),
            map(self.run, torch.split(torch.where(noise > 0.5, high, low), self.rows)),
        )
        parts = map(head.part, outputs)
        is_probability = all(((p >= 0) & (p <= 1)).all() for p in parts)
        return head._replace(lone="probability" if is_probability else "logit")

    def candidates(self, heads: list[Head], output: object) -> list[Head]:
        """Those with a logit for every label, if any has."""
        if len(heads) > 1:
            highest = int(self.source.labels.max())
            heads = [h for h in heads if max(h.part(output).shape[1], 2) > highest] or heads[:1]
        read = (self.reading(head, output) for head in heads)
        return sorted(read, key=lambda head: head.lone is not None)

    def best(self, heads: list[Head]) -> Head:
        """The one that clearly matches the labels best."""
        wins = torch.zeros(len(heads), len(heads), device="cpu")  # row right, and column wrong
        count = 0
        duplicates = {
            (i, j)
            for j, head in enumerate(heads)
            for i in range(j)
            if isinstance(head.place, int) or head.lone
        }
        for output, labels in self.outputs(len(self.source)):
            logits = [head.logits(output).cpu() for head in heads]
            # A later head or a lone number that ranks as another does is its softmax or sigmoid.
            duplicates = {
                (i, j)
                for i, j in duplicates
                if logits[i].shape == logits[j].shape and keeps_order(logits[i], logits[j])
            }
            right = torch.stack([part.argmax(1) == labels for part in logits]).float()
            wins, count = wins + right @ (1 - right).T, count + len(labels)
            first = int((wins - wins.T).sum(1).argmax())
            leads = ((wins - wins.T) / (wins + wins.T).clamp(min=1).sqrt())[first].tolist()
            rivals = {
                j: lead
                for j, lead in enumerate(leads)
                if j != first and (first, j) not in duplicates
            }
            if count >= VOTERS and all(lead >= CLEAR_EARLY for lead in rivals.values()):
                break
        close = [j for j, lead in rivals.items() if lead < CLEAR_AT_THE_END]
        # A tie between widths is between logits and features, and the labels' range may settle it.
        widths = {j: logits[j].shape[1] for j in (first, *close)}
        exact = [j for j, width in widths.items() if width == self.source.labels.max() + 1]
        if len(exact) == 1:
            return heads[exact[0]]
        for j in close:
            if widths[j] == widths[first] or wins[j, first] or not wins[first, j]:
                raise InputError(
                    f"the model's logits may be its {heads[first].place!r} or its "
                    f"{heads[j].place!r} output, which match the labels of {count} images about "
                    "equally; return the one you mean alone, or under the key 'logits'"
                )
        return heads[first]
