"""`curve`: an evaluation whose attack looks for each sample's closest example."""

import math
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.attacks.closest import Closest
from robfast.core.errors import InputError
from robfast.core.goal import MarginFunction
from robfast.core.settings import Numbers
from robfast.core.threat import parse_eps
from robfast.core.verdict import Model
from robfast.evaluation import Evaluator, FolderName, Images
from robfast.results.curve import Curve, curve_of


class CurveEvaluator(Evaluator):
    def __init__(
        self,
        images: Images,
        labels: Tensor | ArrayLike | None,
        max_eps: float | str | None,
        effort: str | None,
        **settings: Any,
    ) -> None:
        # The largest radius depends on the images' size, which the checks are about to find.
        super().__init__(images, labels, 0, Closest(effort=effort or "standard"), **settings)
        threat = self._job.threat
        if threat.region:
            raise InputError("a curve takes one pair of bounds for all pixels; use `evaluate`")
        eps = threat.largest(self._source.shape.numel())
        if max_eps is not None and max_eps != math.inf:
            eps = min(parse_eps(max_eps, threat.bounds, threat.norm), eps)
        if eps == 0:
            raise InputError("max_eps must be above 0; leave it out to search every radius")
        self._job = replace(self._job, threat=replace(threat, eps=eps))

    def curve(self, model: Model, **storage: Any) -> Curve:
        return curve_of(self(model, **storage), self._job.threat, self._source.shape.numel())


def curve(
    model: Model,
    images: Images,
    labels: Tensor | ArrayLike | None = None,
    norm: str = "Linf",
    *,
    max_eps: float | str | None = None,
    effort: str | None = None,
    seed: int = 0,
    mean: Numbers = None,
    std: Numbers = None,
    bounds: Numbers = None,
    tune: str = "auto",
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    progress: bool = False,
    distributed: bool = False,
    out: FolderName | None = None,
    keep_images: bool = True,
    surrogate: Model | None = None,
    target: Tensor | ArrayLike | None = None,
    top: int | None = None,
    reject: int | None = None,
    margin: MarginFunction | None = None,
) -> Curve:
    """Find each sample's smallest distance to an adversarial example, and so the model's accuracy
    at every radius.

    `max_eps` saves the work beyond that radius, where distances are then infinite. The other
    arguments are as in `evaluate`.
    """
    settings = dict(locals())
    of_the_call = {key: settings.pop(key) for key in ("model", "out", "keep_images", "surrogate")}
    return CurveEvaluator(**settings).curve(**of_the_call)
