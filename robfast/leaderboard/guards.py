"""The two comparisons with published figures: clean accuracy before, robust accuracy after."""

import shlex
from pathlib import Path

import torch

from robfast.attacks.race import Race
from robfast.checks.interface import adapted
from robfast.clean import classify
from robfast.data.sources import Source
from robfast.engine.batching import BatchSize, first_batch_size
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.leaderboard.entry import Entry
from robfast.results.result import Result
from robfast.text import radius_text
from robfast.workers import Workers

CLEAN_TOLERANCE = 0.3  # points: published figures are rounded, and picture decoders differ
ROUNDED = 0.005  # published figures have two decimals


def check_clean(
    entry: Entry,
    model: Model,
    source: Source,
    device: torch.device,
    workers: Workers,
    tolerance: float,
) -> None:
    if (published := entry.published.clean) is None:
        return
    mine = workers.share(range(len(source)))
    size = BatchSize(first_batch_size(source.shape.numel()))
    with adapted(model, source, device, entry.model.normalisation) as (probe, _):
        counts = workers.gather(
            lambda: int(classify(probe.adapter, source, mine, device, size).correct.sum())
        )
    if abs((measured := 100 * sum(counts) / len(source)) - published) > tolerance + ROUNDED:
        raise InputError(
            f"{entry.name}'s clean accuracy is {measured:.2f}%, and {published:.2f}% was "
            "published; check its weights and preprocessing, or raise --clean-tolerance"
        )


def weakness(entry: Entry, result: Result, folder: Path | None, has_images: bool) -> list[str]:
    """A warning, if the published AutoAttack run found more than this one."""
    published, measured = entry.published.autoattack, 100 * result.robust_accuracy
    if published is None or measured <= published + ROUNDED:
        return []
    summary = result.summary()
    words = ["robfast", "evaluate", *entry.model.arguments(), *entry.data.arguments()]
    words += ["--eps", radius_text(entry.eps, exact=True), "--effort", "thorough"]
    if repr(Race(effort="thorough")) in summary["attacks"]:
        words += ["--attack", "race,autoattack", "--seed", str(summary["seed"] + 1)]
    if folder:
        words += ["--from", str(folder.resolve()), "--out", f"{folder.resolve()}-stronger"]
        words += [] if has_images else ["--no-images"]
    return [
        f"Weak evaluation: {measured:.2f}% is above AutoAttack's published {published:.2f}%. "
        f"To strengthen it: {shlex.join(words)}"
    ]
