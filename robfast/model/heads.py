"""Finds the logits in what a model returns."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.threat import Threat
from robfast.core.verdict import keeps_order
from robfast.data.sources import Source

Place = int | str | None  # in the output: an index, a key or an attribute, or None for all of it

OUTPUT_NAMES = ("logits", "out", "image_embeds", "pooler_output")
ENCODER_NAMES = {
    "image_embeds",
    "pooler_output",
    "last_hidden_state",
    "hidden_states",
    "attentions",
}
VOTERS = 32  # the fewest images that may settle a vote early
# Leads that settle a vote, in standard deviations of a sign test.
CLEAR_EARLY = 4
CLEAR_AT_THE_END = 2
# On so many images of each kind, a logit would surely have left [0, 1].
PROBABILITY_SAMPLES = 128
NOISE_IMAGES = 8


class Head(NamedTuple):
    """Where the logits are in a model's output, and how to read them."""

    place: Place = None
    lone: Literal["logit", "probability"] | None = None  # class 1's, from a binary classifier
    has_classes: bool = True  # if not, the output may have any shape, and is flattened
    classes: int = 0  # if it has any, only the chosen class is seen, as a one-hot row
    kept: Tensor | None = None  # the only logits that count, if the model is restricted

    def select(self, output: Any) -> Any:
        if self.place is None:
            return output
        if isinstance(self.place, str) and not isinstance(output, Mapping):
            return getattr(output, self.place)
        return output[self.place]

    def part(self, output: Any) -> Any:
        """What is at its place. A classifier's (N,) or (N, C, 1, 1) becomes (N, 1) or (N, C)."""
        part = self.select(output)
        if isinstance(part, np.ndarray):
            part = torch.as_tensor(part, device="cpu")
        if self.has_classes and isinstance(part, Tensor) and part.ndim not in (0, 2):
            row_shape = part.shape[1:]
            is_vector = row_shape.numel() == max(row_shape, default=1)
            if is_vector:
                return part.reshape(len(part), row_shape.numel())
        return part

    def logits(self, output: Any) -> Any:
        if self.classes:
            return self.one_hot(self._replace(classes=0).logits(output))
        part = self.part(output)
        if not self.has_classes:
            return part.reshape(len(part), -1) if isinstance(part, Tensor) and part.ndim else part
        if self.kept is not None:
            return part.index_select(1, self.kept.to(part.device))
        if self.lone:  # a tie goes to class 0, as under `p > 0.5`
            class_0 = 1 - part if self.lone == "probability" else part.new_zeros(part.shape)
            return torch.cat([class_0, part], 1)
        return part

    def one_hot(self, rows: Tensor) -> Tensor:
        """From scores or class numbers. The last column takes any number that is out of range."""
        chosen = rows.argmax(1) if rows.shape[1] > 1 else rows.flatten().long()
        is_in_range = (chosen >= 0) & (chosen < self.classes)
        chosen = chosen.where(is_in_range, self.classes - 1)
        return torch.nn.functional.one_hot(chosen, self.classes).float()

    def __str__(self) -> str:
        name = "output" if self.place is None else f"output[{self.place!r}]"
        return f"{name}, as the {self.lone} of class 1" if self.lone else name


def is_scores(part: object, rows: int) -> bool:
    if not (isinstance(part, Tensor) and part.is_floating_point()):
        return False
    return part.ndim == 2 and len(part) == rows and part.numel() > 0


def has_field(output: object, name: str) -> bool:
    return name in output if isinstance(output, Mapping) else hasattr(output, name)


def places_in(output: Mapping[str, Any] | tuple[Any, ...] | list[Any]) -> list[Place]:
    return list(output) if isinstance(output, Mapping) else list(range(len(output)))


def heads_of(output: Any, rows: int) -> list[Head]:
    """Every part of a classifier's output that may be its logits."""
    if has_field(output, "logits"):
        return [Head("logits")]
    if not isinstance(output, Mapping | tuple | list):
        return [Head()]
    if isinstance(output, Mapping) and set(output) <= ENCODER_NAMES:
        raise InputError(
            "the model is an encoder, with no logits",
            in_python='use task="embedding"',
            on_command_line="use --task embedding",
        )
    if isinstance(output, Mapping) and getattr(output.get("out"), "ndim", 0) == 4:
        return [Head("out")]  # torchvision's segmentation
    heads = [Head(place) for place in places_in(output)]
    return [head for head in heads if is_scores(head.part(output), rows)] or [Head()]


def plain_head(output: Any) -> Head | None:
    """Of a model that is no classifier. None if it has several outputs."""
    if isinstance(output, Tensor | np.ndarray):
        return Head(has_classes=False)
    for name in OUTPUT_NAMES:
        if has_field(output, name):
            return Head(name, has_classes=False)
    if isinstance(output, Mapping | tuple | list) and len(output) == 1:
        (place,) = places_in(output)
        return Head(place, has_classes=False)
    return None


class Vote:
    """Compares heads, two at a time, by the images that only one of them gets right."""

    def __init__(self, heads: list[Head]) -> None:
        self.heads = heads
        self.images = 0
        self.widths: list[int] = []  # each head's number of logits
        # [i, j] counts the images that head i gets right and head j wrong.
        self.wins = torch.zeros(len(heads), len(heads), device="cpu")
        # A later head or a lone number that ranks as another does is its softmax or sigmoid.
        self.duplicates = {
            (earlier, later)
            for earlier, later in combinations(range(len(heads)), 2)
            if isinstance(heads[later].place, int) or heads[later].lone
        }

    def count(self, output: object, labels: Tensor) -> None:
        logits = [head.logits(output).cpu() for head in self.heads]
        self.widths = [part.shape[1] for part in logits]
        self.duplicates = {
            (i, j)
            for i, j in self.duplicates
            if logits[i].shape == logits[j].shape and keeps_order(logits[i], logits[j])
        }
        is_right = torch.stack([part.argmax(1) == labels for part in logits])
        self.wins += (is_right[:, None] & ~is_right[None, :]).sum(2)
        self.images += len(labels)

    @property
    def leader(self) -> int:
        return int((self.wins - self.wins.T).sum(1).argmax())

    def close_rivals(self, clear_lead: float) -> list[int]:
        """The heads that the leader leads by fewer standard deviations than this."""
        leader = self.leader
        wins = self.wins[leader]
        defeats = self.wins[:, leader]
        leads = (wins - defeats) / (wins + defeats).clamp(min=1).sqrt()
        return [
            rival
            for rival, lead in enumerate(leads.tolist())
            if lead < clear_lead and rival != leader and (leader, rival) not in self.duplicates
        ]

    def winner(self, classes: int) -> Head:
        """`classes` is how many the labels suggest."""
        leader = self.leader
        rivals = self.close_rivals(CLEAR_AT_THE_END)
        # A tie between widths is between logits and features, and the labels' range may settle it.
        exact = [head for head in (leader, *rivals) if self.widths[head] == classes]
        if len(exact) == 1:
            return self.heads[exact[0]]
        for rival in rivals:
            is_always_beaten = self.wins[leader, rival] > 0 and self.wins[rival, leader] == 0
            if self.widths[rival] == self.widths[leader] or not is_always_beaten:
                raise InputError(
                    f"the model's logits may be its {self.heads[leader].place!r} or its "
                    f"{self.heads[rival].place!r} output, which match the labels of {self.images} "
                    "images about equally; return the one you mean alone, or under the key 'logits'"
                )
        return self.heads[leader]


class HeadFinder(NamedTuple):
    run: Callable[[Tensor], object]
    source: Source
    threat: Threat
    rows: int

    def outputs(self, count: int) -> Iterator[tuple[object, Tensor]]:
        """With their labels. The images are in no order, since data is often sorted by class."""
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self.source), generator=generator, device="cpu")
        for ids, images in self.source.batches(order[:count].tolist(), self.rows):
            yield self.run(images), self.source.labels[ids]

    def reading(self, head: Head, output: object) -> Head:
        """If the head has one number for each image, says if that is a logit or a probability."""
        part = head.part(output)
        if not is_scores(part, self.rows) or part.shape[1] > 1:
            return head
        low, high = self.threat.limits(self.source.read([0]).cpu())
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(NOISE_IMAGES, *self.source.shape, generator=generator, device="cpu")
        noise_images = torch.where(noise > 0.5, high, low)
        on_data = (batch_output for batch_output, _ in self.outputs(PROBABILITY_SAMPLES))
        on_noise = (self.run(batch) for batch in torch.split(noise_images, self.rows))
        for batch_output in chain(on_data, on_noise):
            values = head.part(batch_output)
            if not ((values >= 0) & (values <= 1)).all():
                return head._replace(lone="logit")
        return head._replace(lone="probability")

    def candidates(self, heads: list[Head], output: object) -> list[Head]:
        """Those with a logit for every label, or else the first. Lone numbers come last."""

        def classes_of(head: Head) -> int:
            return max(int(head.part(output).shape[1]), 2)

        if len(heads) > 1:
            highest_label = int(self.source.labels.max())
            heads = [head for head in heads if classes_of(head) > highest_label] or heads[:1]
        heads = [self.reading(head, output) for head in heads]
        return sorted(heads, key=lambda head: head.lone is not None)

    def best(self, heads: list[Head]) -> Head:
        """The one that clearly matches the labels best."""
        vote = Vote(heads)
        for output, labels in self.outputs(len(self.source)):
            vote.count(output, labels)
            if vote.images >= VOTERS and not vote.close_rivals(CLEAR_EARLY):
                break
        return vote.winner(classes=int(self.source.labels.max()) + 1)
