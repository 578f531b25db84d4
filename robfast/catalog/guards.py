"""The two comparisons with published figures: clean accuracy before, robust accuracy after."""

from pathlib import Path

import torch

from robfast.attacks.race import Race
from robfast.catalog.entry import Entry
from robfast.core.errors import InputError
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.sources import Source
from robfast.model.opening import Purpose, open_model
from robfast.results.result import Result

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
    with open_model(
        model, source, device, entry.model.normalisation, purpose=Purpose.INSPECT
    ) as judge:
        counts = workers.gather(lambda: int(judge.clean_pass(mine).correct.sum()))
    if abs((measured := 100 * sum(counts) / len(source)) - published) > tolerance + ROUNDED:
        raise InputError(
            f"{entry.name}'s clean accuracy is {measured:.2f}%, and {published:.2f}% was "
            "published; check its weights and preprocessing, or raise --clean-tolerance"
        )


def weakness_warnings(
    entry: Entry, result: Result, folder: Path | None, has_images: bool
) -> list[str]:
    """A warning, if the published AutoAttack run found more than this one."""
    published = entry.published.autoattack
    if result._summary.conditions.surrogates:  # a transfer attack is not meant to match it
        return []
    if published is None or (measured := 100 * result.robust_accuracy) <= published + ROUNDED:
        return []
    summary = result.summary()
    words = ["--effort", "thorough"]
    if repr(Race(effort="thorough")) in summary["attacks"]:
        words += ["--attack", "race,autoattack", "--seed", str(summary["seed"] + 1)]
    if folder:
        words += ["--from", str(folder.resolve()), "--out", f"{folder.resolve()}-stronger"]
        words += [] if has_images else ["--no-images"]
    return [
        f"Weak evaluation: {measured:.2f}% is above AutoAttack's published {published:.2f}%. "
        f"To strengthen it: {entry.command(words)}"
    ]
