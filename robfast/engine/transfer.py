"""The transfer attack on a whole batch. Nothing here knows the model under test."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.transfer import KEPT_GAIN, LARGEST_SHIFT, SOFT_WIDTHS, Transfer, moves_pictures
from robfast.core.losses import margin, soft_margin
from robfast.core.objective import Objective
from robfast.core.threat import Threat, left_the_ball
from robfast.engine.ball import ball_of
from robfast.kernels import Move, Plane, new_commands
from robfast.kernels.table import uninitialised_state, upload
from robfast.model.judge import FIRST_IMAGES
from robfast.model.passes import Losses, forward_pass, gradient_pass
from robfast.search.search_model import SearchModel


def resampling(side: int, zooms: Tensor, shifts: Tensor) -> Tensor:
    """For each image, the matrix that interpolates along one axis, and repeats the edge."""
    pixels = torch.arange(side, dtype=torch.float32, device=zooms.device)
    from_centre = pixels - (side - 1) / 2
    moves = LARGEST_SHIFT * (2 * zooms[:, None] * from_centre + side * shifts[:, None])
    places = (pixels + moves).clamp(0, side - 1)
    return (1 - (places[:, None, :, None] - pixels).abs()).clamp(min=0)


def zoomed_and_shifted(images: Tensor, draws: Tensor) -> Tensor:
    """`draws` has three numbers from −1 to 1 for each image. Unlike `grid_sample`, matrix
    products have a gradient that is repeatable on a GPU."""
    zooms, down, across = draws.unbind(1)
    height, width = images.shape[2:]
    return resampling(height, zooms, down) @ images @ resampling(width, zooms, across).mT


class Surrogate(NamedTuple):
    model: SearchModel
    width: float  # of its soft slopes

    def scores(self, images: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """From before any last softmax or sigmoid."""
        widths = images.new_full((len(images),), self.width)
        scores = self.model.scorer(widths, columns, ids, is_exact=True)(images.clone())
        return scores[:, -self.model.own_columns(scores.shape[1]) :]


class Transferred(NamedTuple):
    points: Tensor
    had_slope: Tensor  # for each image, whether any step had a usable gradient


class TransferSearch(NamedTuple):
    attack: Transfer
    surrogates: Sequence[Surrogate]
    threat: Threat
    seed: int
    backend: str

    @property
    def objective(self) -> Objective:
        return self.surrogates[0].model.judge.objective

    def losses(self, columns: Tensor) -> Losses:
        loss = soft_margin if self.objective.has_classes else margin
        return Losses([(loss, len(columns))], columns, columns)

    def draws(self, ids: Sequence[int], device: torch.device) -> Tensor:
        """With the axes [step, image, number]. An image's do not depend on its batch."""
        generators = (np.random.default_rng([self.seed, index]) for index in ids)
        draws = [generator.uniform(-1, 1, (self.attack.steps, 3)) for generator in generators]
        return upload(np.stack(draws, 1).astype(np.float32), device)

    def gradient(self, points: Tensor, columns: Tensor, ids: Tensor, draws: Tensor) -> Tensor:
        """Of the loss of the surrogates' mean scores."""

        def mean_scores(images: Tensor) -> Tensor:
            if moves_pictures(self.threat, self.objective, images.shape[1:]):
                images = zoomed_and_shifted(images, draws).clamp(*self.threat.bounds.in_float32)
            each = [surrogate.scores(images, columns, ids) for surrogate in self.surrogates]
            return torch.stack(each).mean(0)

        _, _, backward = gradient_pass(mean_scores, points.clone(), self.losses(columns))
        return backward()

    def last_points(self, clean: Tensor, ids: Sequence[int]) -> Transferred:
        """`clean` is on the surrogates' device, and `ids` are its rows' places in their data."""
        count = len(clean)
        shape = clean.shape[1:]
        device = clean.device
        rows = torch.arange(count, device=device)
        columns, device_ids = self.surrogates[0].model.judge.columns_and_ids(ids)
        ball = ball_of(self.threat, count, shape, device, self.backend)
        state = uninitialised_state(count, shape.numel(), 1, device)
        state[Plane.CLEAN] = ball.load(rows, clean).flatten(1)
        commands = new_commands(count, norm=ball.norm, eps=ball.eps, low=ball.low, high=ball.high)
        commands["sample"] = ids

        def move(kind: Move, direction: Tensor) -> Tensor:
            commands["move"] = kind
            ball.step(state, direction, commands.copy(), self.seed)
            return ball.images(rows, state[Plane.POINT].view(clean.shape))

        # A task's distance from the clean output has no gradient at the clean image.
        points = move(Move.CLEAN if self.objective.has_classes else Move.BALL, state[0, :0])
        momentum = clean.new_zeros(count, shape.numel())
        for size, draws in zip(self.attack.sizes, self.draws(ids, device), strict=True):
            gradient = self.gradient(points, columns, device_ids, draws)
            gradient = ball.gradient(rows, gradient).flatten(1).nan_to_num(0, 0, 0)
            momentum += (gradient / gradient.abs().mean(1, keepdim=True)).nan_to_num(0, 0, 0)
            commands["size"] = size * ball.reach
            points = move(Move.ASCEND, momentum)
        if not self.threat.allows(points, clean).all():
            raise left_the_ball(self.threat)
        return Transferred(points, momentum.any(1))


def first_gain(surrogate: Surrogate, threat: Threat, seed: int, backend: str) -> float:
    """How far one step raises the surrogate's own loss, on the job's first images."""
    judge = surrogate.model.judge
    search = TransferSearch(Transfer(steps=1), [surrogate], threat, seed, backend)
    count = min(len(judge.source), FIRST_IMAGES)

    def measure(rows: int) -> float:
        gains = []
        for ids, images in judge.source.batches(range(count), rows):
            clean = images.to(judge.device)
            points, _ = search.last_points(clean, ids)
            columns, device_ids = judge.columns_and_ids(ids)
            scores = partial(surrogate.scores, columns=columns, ids=device_ids)
            _, before = forward_pass(scores, clean, search.losses(columns))
            _, after = forward_pass(scores, points, search.losses(columns))
            gains.append(after - before)
        return float(torch.cat(gains).nan_to_num(0, 0, 0).mean())

    judge.passes.add(3 * count, count)
    return judge.batch.fitting(measure, count)


def with_best_width(model: SearchModel, threat: Threat, seed: int, backend: str) -> Surrogate:
    if not (model.has_soft_slopes or model.judge.objective.takes_widths):
        return Surrogate(model, 0.0)
    gains = {
        width: first_gain(Surrogate(model, width), threat, seed, backend) for width in SOFT_WIDTHS
    }
    enough = KEPT_GAIN * max(gains.values())
    useful = [width for width, gain in gains.items() if gain > enough]
    return Surrogate(model, max(useful, default=min(SOFT_WIDTHS)))
