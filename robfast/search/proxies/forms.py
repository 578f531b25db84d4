"""The kinds of proxy. Each runs the defence's own code, and takes scores from within the pass."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robfast.core.objective import without
from robfast.core.verdict import Model
from robfast.model.adapter import Adapter
from robfast.model.bpda import Bridges, Bridging
from robfast.model.stand_ins import through
from robfast.search.proxies.tracing import Features, Tracing

USUAL_WIDTH = 0.1  # of the bridges on the way to the scores
MAJORITY_SOFTNESS = 0.3  # of the usual spread of a member's scores


class Proxy(NamedTuple):
    description: str  # in plain words, with its place in the user's code
    scores: Model  # a row for each image, like the model's own outputs
    is_fitted: bool = False  # to the model's answers, and so no part of the model


class Line(NamedTuple):
    """From pixels to what a network takes, by channel."""

    slope: Tensor
    offset: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return self.slope * images + self.offset


def with_gradients(model: Model) -> Model:
    """Bridges follow the gradient, so a proxy takes one even where its caller wants none."""

    def scores(images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            return model(images.clone()).float()
        with torch.enable_grad():
            return model(images.detach().requires_grad_().clone()).detach().float()

    return scores


class Forms(NamedTuple):
    adapter: Adapter
    classes: int

    def traced(self, images: Tensor, is_complete: Callable[[Tracing], bool]) -> Tracing:
        """A pass with every bridge, as far as it is needed."""
        tracing = Tracing(images, self.classes, is_complete=is_complete)
        with Bridging({}, USUAL_WIDTH):
            tracing.run(lambda x: self.adapter.logits(x, may_detach=False), images)
        return tracing

    def heads(self, numbers: Sequence[int], combine: Callable[[Tensor], Tensor]) -> Model:
        """`combine` gets these heads' scores, stacked."""

        def scores(images: Tensor) -> Tensor:
            heads = self.traced(images, lambda tracing: len(tracing.heads) > max(numbers)).heads
            return combine(torch.stack([heads[number].scores[: len(images)] for number in numbers]))

        return with_gradients(scores)

    def last_network(self, entry: int, line: Line, sees_steps: bool) -> Model:
        """The network that starts at this entry. It is given the image itself; or if it
        `sees_steps`, what the steps before it made, as if they had the gradient of the identity."""

        def scores(images: Tensor) -> Tensor:
            bridging = Bridging({}, USUAL_WIDTH)

            def at_entry(number: int, entering: Tensor) -> Tensor:
                if number != entry:
                    return entering
                with torch.enable_grad():
                    pixels = line(images).to(entering.dtype).expand_as(entering)
                    bridging.otherwise = USUAL_WIDTH
                    return through(entering, pixels) if sees_steps else pixels

            def is_complete(tracing: Tracing) -> bool:
                return bool(tracing.heads) and tracing.heads[-1].entry >= entry

            bridging.otherwise = None  # the steps run as they are written
            tracing = Tracing(images, self.classes, at_entry, is_complete)
            with bridging:
                outputs = tracing.run(
                    lambda x: self.adapter.logits(x, may_detach=False), images.detach().clone()
                )
            return (tracing.heads[-1].scores if outputs is None else outputs)[: len(images)]

        return with_gradients(scores)

    def softened(self, bridges: Bridges, softens_values: bool) -> Model:
        """The whole defence, with these bridges."""
        return with_gradients(
            lambda images: self.adapter.bridged(images, Bridging(bridges, None, softens_values))
        )

    def features(self, number: int, images: Tensor, needs_votes: bool = False) -> Features:
        def is_complete(tracing: Tracing) -> bool:
            if len(tracing.features) <= number:
                return False
            return not needs_votes or tracing.features[number].votes is not None

        return self.traced(images, is_complete).features[number]

    def soft_neighbours(self, number: int, width: float) -> Model:
        """The votes of all that was ranked, each by how nearly it was chosen."""

        def scores(images: Tensor) -> Tensor:
            _, _, ranking, votes = self.features(number, images, needs_votes=True)
            if ranking is None or votes is None:
                raise ValueError("the defence ranked something else in this pass")
            counts = ranking.membership(width).float() @ votes
            shares = counts / counts.abs().sum(1, keepdim=True)
            return (shares.abs() + 1e-3).log()[: len(images)]

        return with_gradients(scores)

    def regression(self, number: int, weights: Tensor, offset: Tensor) -> Model:
        def scores(images: Tensor) -> Tensor:
            return self.features(number, images).values[: len(images)].float() @ weights + offset

        return with_gradients(scores)

    def in_training_mode(self) -> Model:
        """A copy, in which only the user's own layers are switched: torch's would drop units out
        and use the batch's statistics."""
        adapter = copy.deepcopy(self.adapter)
        adapter.detaches = False
        for module in adapter.model.modules() if isinstance(adapter.model, nn.Module) else ():
            bases = (base for base in type(module).__mro__ if base not in (nn.Module, object))
            module.training = not any(base.__module__.startswith("torch.") for base in bases)
        return with_gradients(adapter)


def mean_of(scales: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda members: (members / scales[:, None, None]).mean(0)


def leads(scores: Tensor) -> Tensor:
    """How far each class's score is above the highest of the others."""
    highest = scores.argmax(1)
    first = scores.gather(1, highest[:, None])
    second = without(scores, highest).amax(1, keepdim=True)
    return scores - first.expand_as(scores).scatter(1, highest[:, None], second)


def majority_of(scales: Tensor) -> Callable[[Tensor], Tensor]:
    """For each class, about the least lead within the majority that favours it most."""

    def combine(members: Tensor) -> Tensor:
        each = torch.stack([leads(scores) for scores in members / scales[:, None, None]])
        deciding = each.detach().median(0, keepdim=True).values
        weights = (-(each.detach() - deciding).abs() / MAJORITY_SOFTNESS).softmax(0)
        return (weights * each).sum(0)

    return combine
