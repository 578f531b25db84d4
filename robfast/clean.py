"""The clean pass. It goes over every sample first, so that bad output stops the job early."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.data.sources import Source
from robfast.engine.batching import BatchSize, activations
from robfast.engine.passes import Model
from robfast.errors import InputError, first_line
from robfast.inputs import check_label_range, check_logits
from robfast.verdict import Verdict, judge


class CleanPass(NamedTuple):
    logits: Tensor  # a row for each id
    correct: Tensor
    layer_bytes: int  # per image
    seconds: float  # per image, in the fastest batch


def outputs(model: Model, images: Tensor, device: torch.device, size: BatchSize) -> Tensor:
    parts: list[Tensor] = []
    while len(images):
        batch = images[: size.rows]
        try:
            with torch.no_grad():
                output = model(batch.to(device, copy=True, memory_format=torch.contiguous_format))
        except (RuntimeError, MemoryError) as error:
            size.halve(error, len(batch))
            continue
        check_logits(output, len(batch))
        parts.append(output.to("cpu", copy=True))
        images = images[len(batch) :]
    return torch.cat(parts)


def first_outputs(
    model: Model, images: Tensor, device: torch.device, size: BatchSize
) -> tuple[Tensor, int]:
    """The logits, and the bytes that the layers put out for each image."""
    try:
        with activations(model) as sizes:
            return outputs(model, images, device, size), sum(sizes) // len(images)
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        reason, shape = first_line(error), tuple(images.shape)
        raise InputError(f"the model failed on images of shape {shape}: {reason}") from error


def classify(
    model: Model, source: Source, ids: Sequence[int], device: torch.device, size: BatchSize
) -> CleanPass:
    # Filled in place: small tensors kept between large ones would fragment the heap without bound.
    logits, correct = torch.empty(0, dtype=torch.float32), torch.empty(len(ids), dtype=torch.bool)
    done, layer_bytes, seconds = 0, 0, math.inf
    for rows, images in source.batches(ids, size.rows):
        started = time.perf_counter()
        if done:
            output = outputs(model, images, device, size)
        else:
            output, layer_bytes = first_outputs(model, images, device, size)
            check_label_range(source.labels, output.shape[1])
            logits = logits.new_empty(len(ids), output.shape[1])
        seconds = min(seconds, (time.perf_counter() - started) / len(rows))
        verdicts = judge(output, source.labels[rows])
        if (invalid := verdicts == Verdict.INVALID).any():
            raise InputError(
                f"the model's logits are NaN or infinite on clean image "
                f"{rows[int(invalid.nonzero()[0])]}; check its weights and normalisation"
            )
        here = slice(done, done + len(rows))
        logits[here], correct[here], done = output, verdicts <= Verdict.TIED, here.stop
    return CleanPass(logits, correct, layer_bytes, seconds)
