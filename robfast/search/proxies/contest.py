"""Proxies compete in a short attack on the job's first images. The user's own model judges."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from robfast.core import losses
from robfast.core.objective import lowest_margins
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.model.batching import is_out_of_memory
from robfast.model.judge import FIRST_IMAGES, Judge
from robfast.model.passes import Losses, gradient_pass
from robfast.model.probing import FAILURES
from robfast.search.proxies.forms import Proxy
from robfast.search.search_model import SearchModel

# The attack's radius grows at each step, from a quarter of the usual change to four times that.
RADII = [2 ** (step / 5) / 4 for step in range(21)]
STEP_SIZE = 0.5  # of the radius
MOMENTUM = 0.5
LEAST_GAIN = 0.02  # in the mean log radius, by which a proxy must better those before it
NEARLY_BEST = 0.1  # one that is so close to the best runs too, since 16 images tell little
MOST_CHOSEN = 4
ALIKE = 0.9  # the cosine from which a proxy's gradient adds nothing to a healthy one
T = TypeVar("T")


class Trial:
    def __init__(self, judge: Judge, threat: Threat) -> None:
        self.judge = judge
        self.threat = threat
        self.clean = judge.first_images()
        self.change = threat.typical_change(judge.source.shape)
        self.columns, self.ids = judge.columns_and_ids(range(len(self.clean)))
        if judge.objective.has_classes:  # against its own predictions, so that every image counts
            self.columns = judge.outputs(self.clean).argmax(1)
            judge.passes.add(len(self.clean))

    def scores(self, outputs: Tensor, rows: Tensor) -> Tensor:
        if self.judge.objective.has_classes:
            return outputs.float()
        return self.judge.scores(outputs.float(), self.columns[rows], self.ids[rows])

    def margins(self, points: Tensor, rows: Tensor) -> Tensor:
        self.judge.passes.add(len(points))
        with torch.no_grad():
            scores = self.scores(self.judge.outputs(points), rows)
        return lowest_margins(scores, self.columns[rows])

    def slopes(self, model: Model, points: Tensor, rows: Tensor) -> Tensor:
        self.judge.passes.add(len(points), len(points))
        columns = self.columns[rows]
        climbed = Losses([(losses.margin, len(rows))], columns, columns)
        _, _, backward = gradient_pass(lambda x: self.scores(model(x), rows), points, climbed)
        return backward().nan_to_num(0, 0, 0)

    def start(self, rows: Tensor) -> Tensor:
        clean = self.clean[rows]
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(clean.shape[1:], generator=generator, device="cpu").to(clean)
        return (clean + RADII[0] * self.change * (2 * noise - 1)).clamp(*self.threat.limits(clean))

    def attack(self, model: Model, rows: Tensor) -> Tensor:
        """For each image, the log of the radius at which it first fell. A task's samples need not
        fall, so for them it is minus the log of the margin gained, by the time the radius is 1."""
        clean = self.clean[rows]
        low, high = self.threat.limits(clean)
        points = self.start(rows)
        directions = torch.zeros_like(clean)
        has_classes = self.judge.objective.has_classes
        first_margins = self.margins(clean, rows)
        gains = torch.zeros_like(first_margins)
        log_radii = torch.full_like(first_margins, math.log(1.5 * RADII[-1]))
        going = torch.arange(len(rows), device=rows.device)
        for radius in RADII if has_classes else [r for r in RADII if r <= 1]:
            slopes = self.slopes(model, points[going], rows[going])
            directions[going] = MOMENTUM * directions[going] + slopes
            reach = radius * self.change
            moves = (points - clean + STEP_SIZE * reach * directions.sign()) / reach
            points = (clean + reach * moves.clamp(-1, 1)).clamp(low, high)
            margins = self.margins(points[going], rows[going])
            gains[going] = gains[going].fmax(first_margins[going] - margins)
            if has_classes:
                log_radii[going[margins < 0]] = math.log(radius)
                going = going[~(margins < 0)]
            if not len(going):
                break
        return log_radii if has_classes else -(gains + 1e-3 * gains.max() + 1e-12).log()

    def first_slopes(self, model: Model) -> Tensor | None:
        """Of two images, as rows. None if there are none."""
        rows = torch.arange(min(len(self.clean), 2, self.judge.batch.rows), device=self.ids.device)
        slopes = unless_failing(lambda: self.slopes(model, self.start(rows), rows))
        return slopes.flatten(1) if slopes is not None and slopes.any() else None

    def losses_of(self, model: Model) -> Tensor | None:
        """Lower is stronger."""

        def attack_all(batch_rows: int) -> Tensor:
            rows = torch.arange(len(self.clean), device=self.clean.device)
            parts = torch.split(rows, batch_rows)
            return torch.cat([self.attack(model, part) for part in parts]).cpu()

        return unless_failing(lambda: self.judge.batch.fitting(attack_all, FIRST_IMAGES))


def unless_failing(work: Callable[[], T]) -> T | None:
    """A proxy fails where a pass takes another course than the traced one."""
    try:
        return work()
    except FAILURES as error:
        if is_out_of_memory(error):
            raise
        return None


def is_repeat(result: Tensor, others: list[Tensor]) -> bool:
    """Whether it gave another search's result on every image, and so is likely the same search."""
    return len(result) >= FIRST_IMAGES // 2 and any(torch.equal(result, other) for other in others)


def entrants(trial: Trial, healthy: Model | None, proxies: Sequence[Proxy]) -> list[Proxy]:
    """Those that have a gradient, unless it is much like that of a `healthy` model."""
    own_slopes = trial.first_slopes(healthy) if healthy else None
    entering = []
    for proxy in proxies:
        slopes = trial.first_slopes(proxy.scores)
        if slopes is None:
            continue
        # On the better image, since the two may differ in which wrong class is the highest.
        if own_slopes is None or torch.cosine_similarity(slopes, own_slopes).max() < ALIKE:
            entering.append(proxy)
    return entering


def gain(result: Tensor, over: Tensor) -> float:
    """What it adds, on the images where it is the stronger."""
    return float((over - result).clamp(min=0).mean())


def winners(first: SearchModel, threat: Threat, proxies: Sequence[Proxy]) -> list[Proxy]:
    """The proxies that add to the `first` search and to each other, the strongest first."""
    judge = first.judge

    def first_scores(images: Tensor) -> Tensor:
        return first.unsquashed(images)[:, -judge.classes :]

    trial = Trial(judge, threat)
    is_healthy = judge.gradient.has_slope and first.has_own_gradient and first.visible_share == 1
    proxies = entrants(trial, first_scores if is_healthy else None, proxies)
    best = trial.losses_of(first_scores) if proxies else None
    if best is None:
        return []
    waiting: dict[Proxy, Tensor] = {}
    for proxy in proxies:
        result = trial.losses_of(proxy.scores)
        if result is not None and not is_repeat(result, [best, *waiting.values()]):
            waiting[proxy] = result
    if not waiting:
        return []

    leader = min(waiting, key=lambda proxy: float(waiting[proxy].mean()))
    leading = float(waiting[leader].mean())
    # Where the gradient is not healthy, a proxy that only matches it is worth running too.
    least_lead = LEAST_GAIN if is_healthy else -NEARLY_BEST
    is_ahead = float(best.mean()) - leading >= least_lead
    if not is_ahead and max(gain(result, best) for result in waiting.values()) < NEARLY_BEST:
        return []
    chosen = [leader]
    best = best.minimum(waiting.pop(leader))
    while waiting and len(chosen) < MOST_CHOSEN:
        merits = {p: (gain(result, best), -float(result.mean())) for p, result in waiting.items()}
        proxy = max(merits, key=merits.__getitem__)
        result = waiting.pop(proxy)
        if gain(result, best) >= LEAST_GAIN or result.mean() <= leading + NEARLY_BEST:
            chosen.append(proxy)
            best = best.minimum(result)
    return chosen
