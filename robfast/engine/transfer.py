"""The transfer attack on a whole batch. Nothing here knows the model under test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.transfer import LARGEST_SHIFT, SOFT_WIDTH, Transfer, moves_pictures
from robfast.core.losses import margin, soft_margin
from robfast.core.objective import Objective
from robfast.core.threat import Threat, left_the_ball
from robfast.engine.ball import ball_of
from robfast.kernels import Move, Plane, new_commands
from robfast.kernels.table import uninitialised_state, upload
from robfast.model.passes import Losses, gradient_pass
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


class Transferred(NamedTuple):
    points: Tensor
    had_slope: Tensor  # for each image, whether any step had a usable gradient


class TransferSearch(NamedTuple):
    attack: Transfer
    surrogates: Sequence[SearchModel]
    threat: Threat
    seed: int
    backend: str

    @property
    def objective(self) -> Objective:
        return self.surrogates[0].judge.objective

    def draws(self, ids: Sequence[int], device: torch.device) -> Tensor:
        """With the axes [step, image, number]. An image's do not depend on its batch."""
        generators = (np.random.default_rng([self.seed, index]) for index in ids)
        draws = [generator.uniform(-1, 1, (self.attack.steps, 3)) for generator in generators]
        return upload(np.stack(draws, 1).astype(np.float32), device)

    def gradient(self, points: Tensor, columns: Tensor, ids: Tensor, draws: Tensor) -> Tensor:
        """Of the loss of the surrogates' mean scores."""
        widths = points.new_full((len(points),), SOFT_WIDTH)

        def mean_scores(images: Tensor) -> Tensor:
            if moves_pictures(self.threat, self.objective, images.shape[1:]):
                images = zoomed_and_shifted(images, draws).clamp(*self.threat.bounds.in_float32)
            each = []
            for surrogate in self.surrogates:
                scores = surrogate.scorer(widths, columns, ids, is_exact=True)(images.clone())
                each.append(scores[:, -surrogate.own_columns(scores.shape[1]) :])  # unsquashed
            return torch.stack(each).mean(0)

        loss = soft_margin if self.objective.has_classes else margin
        losses = Losses([(loss, len(points))], columns, columns)
        _, _, backward = gradient_pass(mean_scores, points.clone(), losses)
        return backward()

    def last_points(self, clean: Tensor, ids: Sequence[int]) -> Transferred:
        """`clean` is on the surrogates' device, and `ids` are its rows' places in their data."""
        count = len(clean)
        shape = clean.shape[1:]
        device = clean.device
        rows = torch.arange(count, device=device)
        columns, device_ids = self.surrogates[0].judge.columns_and_ids(ids)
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
