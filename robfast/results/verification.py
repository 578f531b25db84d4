"""Checks adversarial examples again in plain PyTorch, with no kernel, scheduler or tuned copy."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robfast.checks.interface import adapted
from robfast.checks.outputs import check_logits
from robfast.checks.settings import Normalisation
from robfast.data.sources import Source
from robfast.verdict import Verdict, is_feasible, judge

BATCH = 32


@dataclass
class Verification:
    n: int
    correct: int = 0  # clean images
    broken: int = 0  # of those, by an example that passed
    thin: list[int] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)


def verify(
    model: Callable[[Tensor], Tensor],
    source: Source,
    examples: Mapping[int, Tensor],
    claimed: Container[int],
    eps: float,
    device: torch.device,
    normalisation: Normalisation | None,
) -> Verification:
    """Every example must be in the ball, and the `claimed` ones must fool the model."""

    def verdicts(images: Tensor, ids: list[int]) -> list[int]:
        logits = check_logits(probe.adapter(images.to(device, copy=True)), len(ids))
        return judge(logits.cpu(), source.labels[ids]).tolist()

    found = Verification(len(source))
    with adapted(model, source, device, normalisation) as (probe, _), torch.no_grad():
        for ids, clean in source.batches(range(len(source)), BATCH):
            points = torch.stack([examples.get(i, x) for i, x in zip(ids, clean, strict=True)])
            inside = is_feasible(points, clean, eps, source.bounds).tolist()
            before, after = verdicts(clean, ids), verdicts(points, ids)
            for row, index in enumerate(ids):
                was_correct = before[row] <= Verdict.TIED
                found.correct += was_correct
                if not inside[row]:
                    excess = (points[row].double() - clean[row]).abs().max() - eps
                    beyond = (
                        f"{excess:.3g} outside the ball"
                        if excess > 0
                        else f"not within {source.bounds}"
                    )
                    found.failures[index] = f"is {beyond}"
                elif after[row] in (Verdict.THIN, Verdict.BROKEN):
                    found.broken += was_correct
                    if was_correct and after[row] == Verdict.THIN:
                        found.thin.append(index)
                elif index in claimed:
                    found.failures[index] = "does not fool the model"
    return found
