"""The clean pass. It goes over every sample first, so that bad output stops the job early."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.engine.batching import BatchSize, activations
from robfast.engine.passes import Model
from robfast.errors import InputError, first_line
from robfast.inputs import check_logits
from robfast.verdict import Verdict, judge


class CleanPass(NamedTuple):
    logits: Tensor
    correct: Tensor
    layer_bytes: int  # per image
    seconds: float  # per image, in the fastest batch


def outputs(
    model: Model, images: Tensor, device: torch.device, size: BatchSize
) -> Iterator[Tensor]:
    done = 0
    while done < len(images):
        batch = images[done : done + size.rows]
        try:
            with torch.no_grad():
                output = model(batch.to(device, copy=True, memory_format=torch.contiguous_format))
        except (RuntimeError, MemoryError) as error:
            size.halve(error, len(batch))
            continue
        check_logits(output, len(batch))
        done += len(batch)
        yield output.to("cpu", copy=True)


def classify(
    model: Model, images: Tensor, labels: Tensor, device: torch.device, size: BatchSize
) -> CleanPass:
    batches = outputs(model, images, device, size)
    started = time.perf_counter()
    try:
        with activations(model) as sizes:
            parts = [next(batches)]
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        reason, shape = first_line(error), tuple(images.shape)
        raise InputError(f"the model failed on images of shape {shape}: {reason}") from error
    classes, (lowest, highest) = parts[0].shape[1], labels.aminmax()
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"labels must be from 0 to {classes - 1} for this model, "
            f"but range from {lowest} to {highest}"
        )
    seconds, done, verdicts = torch.inf, 0, []
    for part in parts:  # grows as it goes
        seconds = min(seconds, (time.perf_counter() - started) / len(part))
        verdicts.append(judge(part, labels[done : done + len(part)]))
        if (invalid := verdicts[-1] == Verdict.INVALID).any():
            raise InputError(
                f"the model's logits are NaN or infinite on clean image "
                f"{done + int(invalid.nonzero()[0])}; check its weights and normalisation"
            )
        done, started = done + len(part), time.perf_counter()
        if done < len(images):
            parts.append(next(batches))
    correct = torch.cat(verdicts) <= Verdict.TIED
    return CleanPass(torch.cat(parts).float(), correct, sum(sizes) // len(parts[0]), seconds)
