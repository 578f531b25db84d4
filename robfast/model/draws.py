"""What a random model does on average, from repeated calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.budget import FEW_DRAWS, FIRST_DRAWS, MANY_DRAWS
from robfast.core.objective import lowest_margins, without
from robfast.core.verdict import FOOLED, Model
from robfast.model.judge import Judge

SETTLED = 3.5  # standard deviations between the mean margin and 0
# In radii: at so far from its boundary, a draw's gradient counts half.
WIDTH = 0.5
REPEATED_WIDTH = 0.1  # if it is fooled, and will come again just as it is


def drawn_margins(judge: Judge, draws: list[Tensor], ids: list[int]) -> Tensor:
    """A row for each draw, from the last `classes` columns of its outputs."""
    columns, device_ids = judge.columns_and_ids(ids)
    scores = (judge.scores(outputs[:, -judge.classes :], columns, device_ids) for outputs in draws)
    return torch.stack([lowest_margins(part.detach(), columns) for part in scores]).cpu()


def mean_scores(
    judge: Judge, model: Model, images: Tensor, ids: list[int]
) -> tuple[Tensor, Tensor]:
    """The scores of this form's mean outputs, and the margins, with a row for each draw."""
    draws = [judge.outputs(images, model).float() for _ in range(FIRST_DRAWS)]
    return judge.clean_scores(torch.stack(draws).mean(0), ids), drawn_margins(judge, draws, ids)


def by_nearness(gradient: Tensor, losses: Tensor, change: float, draws_repeat: bool) -> Tensor:
    """Each draw's gradient gets the same length, and then fades with the distance from its
    boundary, since it is the share of draws that counts. `change` is the threat's, per pixel."""
    lengths = gradient.flatten(1).abs().sum(1)
    distances = losses / (change * lengths)  # in radii, and above 0 for a draw that is fooled
    widths = torch.where(distances > 0, REPEATED_WIDTH, WIDTH) if draws_repeat else WIDTH
    weights = 1 / (1 + (distances / widths).square()) / lengths
    return gradient * weights.nan_to_num(0, 0, 0).view(-1, *[1] * (gradient.ndim - 1))


class AccuracyDraws(NamedTuple):
    hits: list[str]  # for each image, a "1" for each draw that was right
    rivals: Tensor  # the wrong class with the highest mean output
    margins: Tensor  # the mean
    uncounted: int  # further draws of each image

    def passes(self, row: int) -> int:
        return self.uncounted + len(self.hits[row])


def accuracy_draws(
    judge: Judge, images: Tensor, ids: list[int], draws: int | None = None
) -> AccuracyDraws:
    """So many draws of each image. By default most go to the images whose outcome is in doubt.
    The first draws then only say how many to take: if they counted too, the mean would be biased.
    """
    hits = [""] * len(images)
    every_row = list(range(len(images)))

    def draw(rows: list[int]) -> Tensor:
        outputs = judge.outputs(images[rows])
        verdicts, _ = judge.judged(outputs, *judge.columns_and_ids([ids[row] for row in rows]))
        for row, verdict in zip(rows, verdicts.tolist(), strict=True):
            hits[row] += "0" if verdict in FOOLED else "1"
        return outputs.float()

    if draws is None:
        first_draws = [judge.outputs(images).float() for _ in range(FIRST_DRAWS)]
        margins = drawn_margins(judge, first_draws, ids)
        is_in_doubt = margins.mean(0).abs() < SETTLED * margins.std(0)
        for _ in range(FEW_DRAWS):
            draw(every_row)
        if is_in_doubt.any():
            for _ in range(MANY_DRAWS - FEW_DRAWS):
                draw(is_in_doubt.nonzero()[:, 0].tolist())
    else:
        first_draws = [draw(every_row) for _ in range(min(draws, FIRST_DRAWS))]
        margins = drawn_margins(judge, first_draws, ids)
        for _ in range(draws - len(first_draws)):
            draw(every_row)
    columns, _ = judge.columns_and_ids(ids)
    rivals = without(torch.stack(first_draws).mean(0), columns).argmax(1)
    uncounted = FIRST_DRAWS if draws is None else 0
    return AccuracyDraws(hits, rivals.cpu(), margins.mean(0), uncounted)
