"""One model's outputs, with another's gradient."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.model.stand_ins import through
from robfast.model.survey import Survey
from robfast.model.view import Viewed


class Guided(NamedTuple):
    own: Viewed
    surrogate: Viewed
    classes: int
    factor: float = 1.0  # from the surrogate's scores to the model's

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            outputs = self.own(images.detach().clone(), widths).float()
        if not images.requires_grad:
            return outputs
        widths = images.new_zeros(len(images)) if widths is None else widths
        scores = self.factor * self.surrogate(images, widths)[:, -self.classes :]
        return through(outputs, scores.repeat(1, outputs.shape[1] // self.classes))


def combined(own: Survey, surrogate: Survey) -> tuple[Survey, float]:
    """The model's survey with the surrogate's kinks, and the factor between their scores."""
    ours, theirs = (np.sqrt(np.square(s.changes).mean()) for s in (own, surrogate))
    factor = float(ours / theirs) if ours > 0 and theirs > 0 else 1.0
    return own._replace(view=replace(own.view, scales=surrogate.view.scales)), factor
