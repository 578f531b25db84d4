"""The clean pass. It goes over every sample first, so that bad output stops the job early."""

import torch
from torch import Tensor

from robfast.engine.job import Job
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.inputs import check_logits
from robfast.verdict import Verdict, judge


def first_logits(model: Model, batch: Tensor) -> Tensor:
    try:
        return model(batch)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        shape = tuple(batch.shape)
        raise InputError(f"the model failed on images of shape {shape}: {reason}") from error


def classify(model: Model, images: Tensor, labels: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """Each clean image's logits and verdict, on the CPU."""
    logits, verdicts = [], []
    for start in range(0, len(images), job.batch_size):
        rows = slice(start, start + job.batch_size)
        batch = images[rows].to(job.device, copy=True, memory_format=torch.contiguous_format)
        with torch.no_grad():
            output = model(batch) if start else first_logits(model, batch)
        if start == 0:
            check_logits(output, len(batch), labels, max(a.classes_needed for a in job.attacks))
        output = output.cpu()
        logits.append(output.to(torch.float32, copy=True))
        verdicts.append(judge(output, labels[rows]))
        if (invalid := verdicts[-1] == Verdict.INVALID).any():
            raise InputError(
                f"the model's logits are NaN or infinite on clean image "
                f"{start + int(invalid.nonzero()[0])}; check its weights and normalisation"
            )
    return torch.cat(logits), torch.cat(verdicts)
