"""What a random model does on average, from repeated calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.objective import lowest_margins, without
from robfast.core.verdict import FOOLED
from robfast.model.runner import ModelRunner

# The first draws only say how many to take. If they counted too, the mean would be biased.
FIRST_DRAWS, FEW_DRAWS, MANY_DRAWS = 6, 4, 40
SETTLED = 3.5  # standard deviations between the mean margin and 0


def drawn_margins(model: ModelRunner, draws: list[Tensor], ids: list[int]) -> Tensor:
    """A row for each draw, from the last `classes` columns of its outputs."""
    columns, places = model.whose(ids)
    scores = (model.scores(outputs[:, -model.classes :], columns, places) for outputs in draws)
    return torch.stack([lowest_margins(part.detach(), columns) for part in scores]).cpu()


def mean_scores(model: ModelRunner, images: Tensor, ids: list[int]) -> tuple[Tensor, Tensor]:
    """The scores of the mean outputs, and how far each image's margin varies."""
    draws = [model.outputs(images, model.unsquashed).float() for _ in range(FIRST_DRAWS)]
    noise = drawn_margins(model, draws, ids).std(0)
    return model.clean_scores(torch.stack(draws).mean(0), ids), noise


class AccuracyDraws(NamedTuple):
    hits: list[str]  # for each image, a "1" for each draw that was right
    rivals: Tensor  # the wrong class with the highest mean output
    margins: Tensor  # the mean


def accuracy_draws(model: ModelRunner, images: Tensor, ids: list[int]) -> AccuracyDraws:
    """Most draws go to the images whose outcome is in doubt."""
    draws = [model.outputs(images).float() for _ in range(FIRST_DRAWS)]
    margins = drawn_margins(model, draws, ids)
    in_doubt = margins.mean(0).abs() < SETTLED * margins.std(0)
    hits, rows = [""] * len(images), list(range(len(images)))
    for nth in range(MANY_DRAWS if in_doubt.any() else FEW_DRAWS):
        rows = [row for row in rows if in_doubt[row]] if nth == FEW_DRAWS else rows
        whose = model.whose([ids[row] for row in rows])
        verdicts, _ = model.judged(model.outputs(images[rows]), *whose)
        for row, verdict in zip(rows, verdicts.tolist(), strict=True):
            hits[row] += "0" if verdict in FOOLED else "1"
    rivals = without(torch.stack(draws).mean(0), model.whose(ids)[0]).argmax(1)
    return AccuracyDraws(hits, rivals.cpu(), margins.mean(0))
