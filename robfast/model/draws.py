"""What a random model does on average, from repeated calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.objective import lowest_margins, without
from robfast.core.verdict import FOOLED, Model
from robfast.model.judge import Judge

# The first draws only say how many to take. If they counted too, the mean would be biased.
FIRST_DRAWS = 6
FEW_DRAWS = 4
MANY_DRAWS = 40
SETTLED = 3.5  # standard deviations between the mean margin and 0


def drawn_margins(judge: Judge, draws: list[Tensor], ids: list[int]) -> Tensor:
    """A row for each draw, from the last `classes` columns of its outputs."""
    columns, device_ids = judge.columns_and_ids(ids)
    scores = (judge.scores(outputs[:, -judge.classes :], columns, device_ids) for outputs in draws)
    return torch.stack([lowest_margins(part.detach(), columns) for part in scores]).cpu()


def mean_scores(
    judge: Judge, model: Model, images: Tensor, ids: list[int]
) -> tuple[Tensor, Tensor]:
    """The scores of this form's mean outputs, and how far each image's margin varies."""
    draws = [judge.outputs(images, model).float() for _ in range(FIRST_DRAWS)]
    noise = drawn_margins(judge, draws, ids).std(0)
    return judge.clean_scores(torch.stack(draws).mean(0), ids), noise


class AccuracyDraws(NamedTuple):
    hits: list[str]  # for each image, a "1" for each draw that was right
    rivals: Tensor  # the wrong class with the highest mean output
    margins: Tensor  # the mean


def accuracy_draws(judge: Judge, images: Tensor, ids: list[int]) -> AccuracyDraws:
    """Most draws go to the images whose outcome is in doubt."""
    first_draws = [judge.outputs(images).float() for _ in range(FIRST_DRAWS)]
    margins = drawn_margins(judge, first_draws, ids)
    is_in_doubt = margins.mean(0).abs() < SETTLED * margins.std(0)
    hits = [""] * len(images)

    def draw(rows: list[int]) -> None:
        columns, device_ids = judge.columns_and_ids([ids[row] for row in rows])
        verdicts, _ = judge.judged(judge.outputs(images[rows]), columns, device_ids)
        for row, verdict in zip(rows, verdicts.tolist(), strict=True):
            hits[row] += "0" if verdict in FOOLED else "1"

    for _ in range(FEW_DRAWS):
        draw(list(range(len(images))))
    if is_in_doubt.any():
        for _ in range(MANY_DRAWS - FEW_DRAWS):
            draw(is_in_doubt.nonzero()[:, 0].tolist())
    columns, _ = judge.columns_and_ids(ids)
    rivals = without(torch.stack(first_draws).mean(0), columns).argmax(1)
    return AccuracyDraws(hits, rivals.cpu(), margins.mean(0))
