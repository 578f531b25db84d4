"""Finds the logits in what a model returns."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.threat import Threat
from robfast.core.verdict import keeps_order
from robfast.data.sources import Source
from robfast.model.origins import Origin, Origins

Place = int | str | None  # in the output: an index, a key or an attribute, or None for all of it

FAILURES = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)  # on a wrong input
LOGIT_NAMES = ("logits", "logits_per_image")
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
# Outputs of unknown origin are looked at on so many images. Noise makes up for missing data.
SAMPLED_IMAGES = 136
LEAST_NOISE_IMAGES = 8


def holds_numbers(output: object) -> bool:
    """Whether it is a list, or a list of lists, of plain numbers."""
    if not (isinstance(output, list | tuple) and output):
        return False
    return all(np.isscalar(item) or holds_numbers(item) for item in output)


def as_one_tensor(output: Any) -> Any:
    """From an array, a list of numbers, or a list with a row for each image. Anything else is
    returned as it is."""
    if isinstance(output, np.ndarray | np.generic) or holds_numbers(output):
        array = np.array(output)  # a copy, since torch takes no negative strides
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"the model returns {str(array.flat[0])!r}, which is no number; return its scores, "
                "or the number of its class"
            )
        return torch.from_numpy(array)
    if isinstance(output, list | tuple):
        rows = [as_one_tensor(item) for item in output]
        are_rows = all(isinstance(row, Tensor) and row.ndim <= 1 for row in rows)
        if are_rows and len({(row.shape, row.dtype) for row in rows}) == 1:
            return torch.stack(rows)
    return output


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
        if not isinstance(part, Tensor):
            part = as_one_tensor(part)
        elif part.requires_grad and not torch.is_grad_enabled():
            part = part.detach()  # the model switched gradients on for itself
        if self.has_classes and isinstance(part, Tensor) and part.ndim not in (0, 2):
            row_shape = part.shape[1:]
            is_vector = row_shape.numel() == max(row_shape, default=1)
            if is_vector:
                return part.reshape(len(part), row_shape.numel())
        return part

    def gives_scores(self, output: Any, rows: int) -> bool:
        try:
            return is_scores(self.part(output), rows)
        except (IndexError, ValueError):  # no such place at this batch size, or no table of numbers
            return False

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
        chosen = rows.argmax(1) if rows.shape[1] > 1 else rows.flatten().float().round().long()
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
    for name in LOGIT_NAMES:
        if has_field(output, name):
            return [Head(name)]
    if holds_numbers(output) or not isinstance(output, Mapping | tuple | list):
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
    return [head for head in heads if head.gives_scores(output, rows)] or [Head()]


def plain_head(output: Any) -> Head | None:
    """Of a model that is no classifier. None if it has several outputs."""
    if isinstance(output, Tensor | np.ndarray) or holds_numbers(output):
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
    rows: int  # of the first output
    other_rows: int  # another batch size that the model may be given

    def outputs(self, count: int) -> Iterator[tuple[object, Tensor]]:
        """With their labels. The images are in no order, since data is often sorted by class."""
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self.source), generator=generator, device="cpu")
        for ids, images in self.source.batches(order[:count].tolist(), self.rows):
            yield self.run(images), self.source.labels[ids]

    def sampled(self, head: Head) -> Iterator[Tensor]:
        """Its values on the data and then on noise, a batch at a time."""
        count = min(len(self.source), SAMPLED_IMAGES - LEAST_NOISE_IMAGES)
        for output, _ in self.outputs(count):
            yield head.part(output)
        low, high = self.threat.limits(self.source.read([0]).cpu())
        generator = torch.Generator().manual_seed(0)
        for _ in range(count, SAMPLED_IMAGES, self.rows):
            noise = torch.rand(self.rows, *self.source.shape, generator=generator, device="cpu")
            yield head.part(self.run(torch.where(noise > 0.5, high, low)))

    def origin(self, head: Head) -> Origin:
        images = self.source.read([0] * self.rows)
        origins = Origins()
        with origins:
            part = head.part(self.run(images))
        return origins.of(part)

    def gives_probabilities(self, head: Head) -> bool:
        """Its last operations tell. Where they are hidden, as in an ONNX file, its values do."""
        origin = self.origin(head)
        if origin is not Origin.UNKNOWN:
            return origin is Origin.SQUASH
        return all(((values >= 0) & (values <= 1)).all() for values in self.sampled(head))

    def check_not_logarithms(self, head: Head) -> None:
        """For outputs that are compared with 0, which no log-probability is above."""
        if self.origin(head) is Origin.LOG_SQUASH:
            raise InputError(
                "the model returns log-probabilities, which would be read as logits",
                "leave out its last log-sigmoid or log-softmax",
            )

    def whole_numbers(self, head: Head) -> set[float]:
        """The values that it takes, if all are whole. Otherwise none."""
        if self.origin(head) is not Origin.UNKNOWN:  # as behind a saturated sigmoid
            return set()
        numbers: set[float] = set()
        for values in self.sampled(head):
            if values.frac().any():
                return set()
            numbers.update(values.flatten().tolist())
        return numbers

    def reading(self, head: Head, output: object) -> Head:
        """If the head has one number for each image, says if that is a logit or a probability."""
        part = head.part(output)
        if not is_scores(part, self.rows) or part.shape[1] > 1:
            return head
        return head._replace(lone="probability" if self.gives_probabilities(head) else "logit")

    def heads(self, output: object) -> list[Head]:
        """The parts that have a row for each image. At one batch size, a part with a row for each
        class or prompt may look the same, so a second size tells them apart."""
        heads = heads_of(output, self.rows)
        if heads[0].place in (None, *LOGIT_NAMES) or self.other_rows == self.rows:
            return heads
        try:
            other = self.run(self.source.read([0] * self.other_rows))
        except FAILURES:  # the checks of the batch will say why
            return heads
        rows = self.other_rows
        fitting = [head for head in heads if head.gives_scores(other, rows)]
        if not fitting and Head().gives_scores(other, rows):
            return [Head()]  # a list with a row for each image
        return fitting or heads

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
