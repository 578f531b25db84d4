"""Scores and gradients, by the fastest faithful means. No verdict rests on them."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.kernels.cpu.network import Network
from robfast.model.bpda import Bridges
from robfast.model.draws import by_nearness
from robfast.model.judge import Judge
from robfast.model.precision import NO_TF32, Tf32
from robfast.search.calibration import Calibration
from robfast.search.smoothing import PLAIN, SmoothedForm, SmoothedModel


@dataclass(frozen=True, kw_only=True, eq=False)
class SearchModel:
    """It never changes. BPDA, calibration and tuning each take one and return another."""

    judge: Judge
    exact: SmoothedModel  # in float32

    bridges: Bridges = field(default_factory=dict)  # where BPDA is applied
    calibration: Calibration | None = None
    visible_share: float = 1.0  # of the model's slope, in its gradient
    follows_proxies: bool = False  # it gets what attacks on parts of the model have left

    tuned: SmoothedForm | None = None  # a faster copy of `exact`
    fused: Network | None = None  # what `tuned` is, if it is one
    captured: SmoothedForm | None = None  # `exact` in CUDA graphs
    tf32: Tf32 = NO_TF32  # for passes that need not be exact
    exact_below: float = 0.0  # a margin within this share of the largest logit is in doubt

    draws: int = 1  # of a random model, that each pass averages over
    noise: Mapping[int, float] = field(default_factory=dict)  # by id: how far its margin varies
    with_few_outcomes: Collection[int] = ()  # the ids whose draws repeat

    @classmethod
    def plain(cls, judge: Judge) -> "SearchModel":
        """The model's own scores, with its own gradient or its surrogate's."""
        exact = SmoothedModel(judge.differentiable.as_given(), PLAIN)
        if judge.surrogate:
            exact = exact._replace(surrogate=cls.plain(judge.surrogate).exact)
        return cls(judge=judge, exact=exact)

    @property
    def has_own_gradient(self) -> bool:
        return not (self.exact.surrogate or self.bridges)

    @property
    def has_soft_slopes(self) -> bool:
        return bool(self.exact.smoothing.scales)

    @property
    def is_squashed(self) -> bool:
        """If so, each row of scores is followed by those from before the last squash."""
        return self.exact.smoothing.is_squashed

    @property
    def takes_widths(self) -> bool:
        """Of soft slopes, in each pass."""
        return self.judge.objective.takes_widths or not self.exact.smoothing.is_plain

    @property
    def draws_repeat(self) -> bool:
        """On most images, as a random ensemble's do."""
        return 2 * len(self.with_few_outcomes) > len(self.noise)

    def own_columns(self, columns: int) -> int:
        """How many of a row's scores are the model's own."""
        return columns // 2 if self.is_squashed else columns

    def calibrated_radius(self, threat: Threat) -> float:
        """That of the calibration's noise, in units of the threat's."""
        return self.calibration.eps / threat.eps if self.calibration else 1.0

    def form(self, is_exact: bool) -> SmoothedForm:
        return (self.captured if is_exact else self.tuned) or self.exact

    def scorer(self, widths: Tensor | None, columns: Tensor, ids: Tensor, is_exact: bool) -> Model:
        """From a batch of images to its scores. `widths` are those of its soft slopes."""
        form = self.form(is_exact)
        slopes = None if self.exact.smoothing.is_plain else widths
        objective = self.judge.objective

        def scores(images: Tensor) -> Tensor:
            outputs = form(images, slopes).float()
            if objective.takes_widths and widths is not None:
                return objective.annealed(*self.judge.labelled(outputs, columns, ids), widths)
            return self.judge.scores(outputs, columns, ids)

        return scores

    def weighted(self, gradient: Tensor, losses: Tensor, threat: Threat) -> Tensor:
        """A batch's gradient, as momentum should add it to those of other draws."""
        if not self.judge.is_random or self.draws > 1:
            return gradient
        change = threat.typical_change(gradient.shape[1:])
        return by_nearness(gradient, losses, change, self.draws_repeat)

    def precision(self, is_exact: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_exact else self.tf32.allowed()

    def unsquashed(self, images: Tensor) -> Tensor:
        """The outputs, with the logits from before any last softmax or sigmoid after them."""
        return self.exact(images, images.new_zeros(len(images)))
