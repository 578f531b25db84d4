"""The steps that ready a model for the search. Each takes a search model and returns another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.model.bpda import Bridges
from robfast.model.independence import differ
from robfast.model.judge import FIRST_IMAGES, Judge
from robfast.search.bpda_choice import BridgeChooser
from robfast.search.calibration import Calibration, calibrate, with_surrogate
from robfast.search.masked_gradient import visible_share
from robfast.search.search_model import SearchModel
from robfast.search.smoothing import PLAIN, SmoothedModel


def bridged(search: SearchModel, threat: Threat, seed: int) -> SearchModel:
    """With BPDA, at the operations where it makes a short attack stronger."""
    judge = search.judge
    owner = judge.surrogate or judge  # of the gradient
    if not owner.gradient.may_be_partial:
        return search

    def choose(rows: int) -> Bridges:
        comparable = partial(owner.with_same_draws, seed=seed)
        images = judge.first_images()
        chooser = BridgeChooser(owner.differentiable, comparable, images, threat, rows)
        bridges = chooser.choose()
        owner.passes.add(*chooser.passes)
        return bridges

    bridges = judge.batch.fitting(choose, FIRST_IMAGES)
    if not bridges:
        return search
    exact = SmoothedModel(owner.differentiable.with_bridges(bridges).forward, PLAIN)
    if judge.surrogate:
        exact = search.exact._replace(surrogate=exact)
    return replace(search, exact=exact, bridges=bridges)


def calibration_of(judge: Judge, model: Model, threat: Threat, seed: int) -> Calibration:
    def scores(outputs: Tensor, ids: Sequence[int]) -> Tensor:
        return judge.scores(outputs, *judge.columns_and_ids(ids))

    def measure(rows: int) -> Calibration:
        return calibrate(
            judge.with_same_draws(model, seed),
            judge.source,
            judge.classes,
            threat,
            seed,
            judge.device,
            rows,
            scores=None if judge.annotations is None else scores,
        )

    calibration = judge.batch.fitting(measure, FIRST_IMAGES)
    judge.passes.add(*calibration.passes)
    return calibration


def calibrated(search: SearchModel, threat: Threat, seed: int) -> SearchModel:
    """With soft slopes of measured widths, and logits from before any last softmax or sigmoid."""
    judge = search.judge
    calibration = calibration_of(judge, search.exact.model, threat, seed)
    exact = search.exact._replace(smoothing=calibration.smoothing)
    if exact.surrogate:
        theirs = calibration_of(judge.surrogate or judge, exact.surrogate.model, threat, seed)
        calibration, factor = with_surrogate(calibration, theirs)
        surrogate = exact.surrogate._replace(smoothing=theirs.smoothing)
        exact = exact._replace(surrogate=surrogate, factor=factor)
    return replace(search, exact=exact, calibration=calibration)


def with_masking_measured(search: SearchModel, threat: Threat) -> SearchModel:
    """Knowing how much of the model's slope its own gradient shows."""
    judge = search.judge
    can_be_measured = judge.gives_verdicts and judge.gradient.has_slope
    if not (can_be_measured and search.has_own_gradient):
        return search

    def logits(images: Tensor) -> Tensor:
        return search.unsquashed(images)[:, -judge.classes :]

    def mixture(images: Tensor) -> Tensor:
        """Outputs that are not classes count as two: 0, and a fixed mixture of them all."""
        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(judge.classes, 1, generator=generator, device="cpu")
        mixed = logits(images).float().nan_to_num(0, 0, 0) @ weights.to(images)
        return torch.cat([torch.zeros_like(mixed), mixed], 1)

    def measure(rows: int) -> float:
        model: Model = logits if judge.objective.has_classes else mixture
        images = judge.first_images()
        if judge.is_random:
            model = judge.with_same_draws(model, seed=0)
            rows = 1  # each row of a batch has its own draws
            judge.passes.add(2)
            if differ(judge.outputs(images[:1], model), judge.outputs(images[:1], model)):
                return 1.0  # it has a generator of its own, so its slope cannot be measured
        return visible_share(model, images, threat, rows, judge.passes)

    return replace(search, visible_share=judge.batch.fitting(measure, FIRST_IMAGES))
