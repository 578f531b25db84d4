"""`curve`: an evaluation that looks for each sample's closest example."""

from typing import Any

from robfast.core.config import CURVE, options_of, with_options
from robfast.core.norms import Norm
from robfast.core.verdict import Model
from robfast.evaluation import Evaluator, Images, Labels, take_call_options
from robfast.results.curve import Curve, curve_of
from robfast.stop_rules import SmallestDistance


class CurveEvaluator(Evaluator):
    def __init__(
        self, images: Images, labels: Labels, max_eps: float | str | None, **options: Any
    ) -> None:
        self._stop_rule = SmallestDistance(max_eps)  # which sets the radius
        super().__init__(images, labels, 0, **options)

    def curve(self, model: Model, **options: Any) -> Curve:
        return curve_of(self(model, **options), self._source.shape)


@with_options(options_of(CURVE))
def curve(
    model: Model,
    images: Images,
    labels: Labels = None,
    norm: Norm = "Linf",
    *,
    max_eps: float | str | None = None,
    **options: Any,
) -> Curve:
    """Find each sample's smallest distance to an adversarial example, and so the model's accuracy
    at every radius.

    `max_eps` saves the work beyond that radius, where distances are then infinite. The other
    arguments are as in `evaluate`.
    """
    of_the_call = take_call_options(options)
    return CurveEvaluator(images, labels, max_eps, norm=norm, **options).curve(model, **of_the_call)
