"""The clean pass. It goes over every sample first, so that bad output stops the job early."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.verdict import Model, Verdict, judge
from robfast.data.sources import Source
from robfast.model.batching import BatchSize, activations
from robfast.model.outputs import check_finite, check_logits


class CleanPass(NamedTuple):
    ids: Sequence[int]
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
        parts.append(check_logits(output, len(batch)).to("cpu", copy=True))
        images = images[len(batch) :]
    return torch.cat(parts)


def classify(
    model: Model, source: Source, ids: Sequence[int], device: torch.device, size: BatchSize
) -> CleanPass:
    # Filled in place: small tensors kept between large ones would fragment the heap without bound.
    logits, correct = (
        torch.empty(0, dtype=torch.float32, device="cpu"),
        torch.empty(len(ids), dtype=torch.bool, device="cpu"),
    )
    done, layer_bytes, seconds = 0, 0, math.inf
    for rows, images in source.batches(ids, size.rows):
        started = time.perf_counter()
        if done:
            output = outputs(model, images, device, size)
        else:
            with activations(model) as sizes:
                output = outputs(model, images, device, size)
            layer_bytes = sum(sizes) // len(images)
            logits = logits.new_empty(len(ids), output.shape[1])
        seconds = min(seconds, (time.perf_counter() - started) / len(rows))
        check_finite(verdicts := judge(output, source.labels[rows]), rows)
        here = slice(done, done + len(rows))
        logits[here], correct[here], done = output, verdicts <= Verdict.TIED, here.stop
    return CleanPass(ids, logits, correct, layer_bytes, seconds)
