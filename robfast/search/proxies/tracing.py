"""Watches one pass of a defence for its parts: where an image enters a network, where a network
gives a score for each class, and what is ranked. It knows no class's name."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robfast.model.bpda import EXITS, Site, name_of, site_here, tensors_in
from robfast.model.rankings import RANKINGS, Ranking, ranking_of

LOOK_UPS = "getitem", "index_select", "gather", "take", "take_along_dim", "embedding"
CREATIONS = (
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
)


class Head(NamedTuple):
    """The first scores for each class that a network gives."""

    scores: Tensor
    entry: int  # the number of the latest entry that they depend on
    weights: int | None  # the id of its layer's, which tells the members of an ensemble apart
    site: Site


class Features(NamedTuple):
    """A row for each image, which the defence ranks or takes out of torch."""

    values: Tensor
    site: Site
    ranking: Ranking | None = None
    votes: Tensor | None = None  # what it looks up for the chosen ones: a row for each value


class PassEnded(BaseException):
    """What was wanted of the pass has been seen. No `except Exception` in a model catches this."""


class Tracing(TorchFunctionMode):
    """An *entry* is a call that takes a batch shaped like the images, and gives another shape."""

    def __init__(
        self,
        images: Tensor,
        classes: int,
        at_entry: Callable[[int, Tensor], Tensor] | None = None,
        is_complete: Callable[["Tracing"], bool] | None = None,
    ) -> None:
        """`at_entry` may replace what enters, given the entry's number."""
        super().__init__()
        self.shape = images.shape[1:]
        self.classes = classes
        self.at_entry = at_entry
        self.is_complete = is_complete
        self.entries: list[Tensor] = []
        self.heads: list[Head] = []
        self.features: list[Features] = []
        # By id, each with its tensor so that the id is not used again.
        self.origins: dict[int, tuple[Tensor, int]] = {}  # the latest entry that it depends on
        self.indices: dict[int, tuple[Tensor, int]] = {}  # the features that it ranks
        self.counts: set[int] = set()  # those made of whole numbers alone, such as votes

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor | None:
        """The outputs, unless the pass ended early."""
        with suppress(PassEnded), self:
            return model(images)
        return None

    def is_image(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_floating_point() and x.shape[1:] == self.shape

    def is_scores(self, x: Tensor) -> bool:
        has_a_row_of_classes = x.shape[1:2] == (self.classes,) == (x.shape[1:].numel(),)
        return x.is_floating_point() and has_a_row_of_classes

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, _ = name_of(func)
        result = func(*args, **kwargs)
        if name in CREATIONS:
            return result
        if args and self.is_entry(args[0], result):
            return self.entered(func, args, kwargs, result)
        tensors = tensors_in(args) + tensors_in(list(kwargs.values()))
        traced = [x for x in tensors if id(x) in self.origins]
        if traced:
            origin = max(self.origins[id(x)][1] for x in traced)
            for part in tensors_in(list(result) if isinstance(result, tuple) else result):
                self.origins[id(part)] = part, origin
            is_counted = all(not x.is_floating_point() or id(x) in self.counts for x in traced)
            if is_counted and isinstance(result, Tensor):
                self.counts.add(id(result))
            if not any(map(self.is_scores, traced)):
                if not is_counted:
                    self.note_head(result, origin, tensors)
                self.note_features(name, args, kwargs, result, tensors)
        return result

    def is_entry(self, first: Any, result: Any) -> bool:
        gives_rows = isinstance(result, Tensor) and result.is_floating_point() and result.ndim > 1
        return gives_rows and self.is_image(first) and not self.is_image(result)

    def entered(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
        number = len(self.entries)
        self.entries.append(args[0])
        if self.at_entry:
            images = self.at_entry(number, args[0])
            if images is not args[0]:
                result = func(images, *args[1:], **kwargs)
        self.origins[id(result)] = result, number
        self.note_head(result, number, tensors_in(args))
        return result

    def note_head(self, result: Any, origin: int, arguments: list[Tensor]) -> None:
        if not (isinstance(result, Tensor) and self.is_scores(result)):
            return
        if any(id(x) in self.indices for x in arguments):  # a count of votes, and no network's
            return
        weights = [id(x) for x in arguments if isinstance(x, torch.nn.Parameter)]
        scores = result.flatten(1).clone()  # the model may go on in place
        self.heads.append(
            Head(scores, origin, weights[0] if weights else None, site_here("scores"))
        )
        self.end_if_complete()

    def note_features(
        self, name: str, args: Any, kwargs: dict[str, Any], result: Any, arguments: list[Tensor]
    ) -> None:
        ranked = next((self.indices[id(x)][1] for x in arguments if id(x) in self.indices), None)
        if ranked is not None and isinstance(result, Tensor):
            self.note_use(name, args, result, ranked)
        elif name in RANKINGS and args[0].ndim == 2:
            ranking = ranking_of(name, args, kwargs, result)
            if ranking:
                self.indices[id(ranking.indices)] = ranking.indices, len(self.features)
                self.features.append(Features(args[0], site_here(name), ranking))
        elif name in EXITS and args[0].ndim > 1 and args[0].is_floating_point():
            self.features.append(Features(args[0].flatten(1), site_here(name)))
        self.end_if_complete()

    def note_use(self, name: str, args: Any, result: Tensor, number: int) -> None:
        """Of the indices of these features, or of what was made from them."""
        features = self.features[number]
        self.indices[id(result)] = result, number
        if features.ranking is None or features.votes is not None:
            return
        if args[0] is features.ranking.indices and result.dtype == args[0].dtype:
            ranking = features.ranking.with_indices(result, args[1] if name == "getitem" else None)
            self.features[number] = features._replace(ranking=ranking)
        elif name in LOOK_UPS:
            tables = [x for x in tensors_in(args) if id(x) not in self.origins]
            votes = self.as_votes(tables[0], features.values.shape[1]) if tables else None
            self.features[number] = features._replace(votes=votes)

    def as_votes(self, table: Tensor, count: int) -> Tensor | None:
        """A row of scores for each of so many ranked values, from such rows or from labels."""
        if table.shape == (count, self.classes):
            return table.detach().float()
        if table.shape[-1:] != (count,) or table.is_floating_point():
            return None
        labels = table.reshape(-1, count)[0]
        return (labels[:, None] == torch.arange(self.classes, device=table.device)).float()

    def end_if_complete(self) -> None:
        if self.is_complete and self.is_complete(self):
            raise PassEnded
