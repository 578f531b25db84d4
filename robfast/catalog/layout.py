"""Chooses how a file's axes or a folder's classes are to be read, by what fits the model."""

from collections.abc import Mapping

import torch

from robfast.core.errors import InputError
from robfast.core.settings import Normalisation
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.model.independence import differ
from robfast.model.interface import adapted


def fitting(
    readings: Mapping[str, Source],
    model: Model,
    device: torch.device,
    normalisation: Normalisation | None,
) -> Source:
    """Of a file's `readings`, the likeliest comes last."""
    if len(readings) == 1:
        return next(iter(readings.values()))
    if numberings := {name: s.class_folders for name, s in readings.items() if s.class_folders}:
        with adapted(model, readings["with pictures"], device, normalisation) as (_, classes):
            has_places = (
                numberings["with pictures"].are_named and len(numberings["all"].labels) <= classes
            )
        return readings["all" if has_places else "with pictures"]
    logits = {}
    for name, source in readings.items():
        try:
            with adapted(model, source, device, normalisation) as (probe, _):
                logits[name] = probe.logits(probe.pair)
        except InputError as error:
            failure = error
    if not logits:
        raise failure
    first, last = next(iter(logits)), next(reversed(logits))
    if logits[first].shape != logits[last].shape or differ(logits[first], logits[last]):
        raise InputError(
            f"the model takes these images both as stored and with their channels first; "
            f"say which they are with --layout {first} or --layout {last}"
        )
    return readings[last]
