"""How many logits a classifier has, before it is known how its data is labelled."""

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.settings import Normalisation
from robfast.core.verdict import Model
from robfast.data.sources import Source, TensorSource
from robfast.model.heads import heads_of, is_scores
from robfast.model.opening import Purpose, open_model


def logit_widths(
    model: Model, source: Source, device: torch.device, normalisation: Normalisation | None
) -> set[int]:
    """Of each output that may be the logits. Empty if the model gives class numbers, or fails;
    opening it for the job will then say what is wrong."""
    pair = source.read([0, 0])
    unlabelled = TensorSource(pair, [0, 0], source.bounds)
    unlabelled.channels_last = source.channels_last
    try:
        with open_model(
            model, unlabelled, device, normalisation, purpose=Purpose.INSPECT, has_labels=False
        ) as judge:
            output = judge.probe.output(pair)
            parts: list[Tensor] = [head.part(output) for head in heads_of(output, len(pair))]
    except InputError:
        return set()
    return {max(part.shape[1], 2) for part in parts if is_scores(part, len(pair))}
