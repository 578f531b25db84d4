"""What a model did on a corrupted test set."""

from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from typing import Any

from robfast.core.errors import InputError
from robfast.core.quantities import ACCURACY, Quantity
from robfast.data.corrupted import ALEXNET_ERRORS
from robfast.results.summary import Conditions, Cost, Figure, Summary
from robfast.store.corruptions import CorruptionStore, read_corruptions

MCE = Quantity("mCE", is_share=True)


@dataclass(frozen=True)
class Corruptions:
    """A model's accuracies on a corrupted test set, each from 0 to 1.

    Attributes:
        data: The set's name, such as "CIFAR-10-C".
        n: The images of each kind and severity.
        accuracies: By kind, then by severity, as in `accuracies["fog"][5]`.
        mce: On a whole ImageNet set, the mean over kinds of the error as a share of AlexNet's.
            Otherwise None.
        warnings: Reasons to doubt the figures.
        seconds: Wall time, or None if a stored result does not have it.
        scope: The kinds and severities in words. Empty for a standard set that is taken whole.
    """

    data: str
    n: int
    accuracies: dict[str, dict[int, float]]
    mce: float | None
    warnings: list[str] = field(default_factory=list)
    seconds: float | None = field(default=None, compare=False)
    scope: str = ""
    _own_images: str = field(default="", compare=False, repr=False)  # their digest, if stored

    @property
    def severities(self) -> list[int]:
        return list(next(iter(self.accuracies.values())))

    @property
    def accuracy(self) -> float:
        """The mean over kinds and severities, by which RobustBench ranks models."""
        return fmean(share for row in self.accuracies.values() for share in row.values())

    @property
    def _summary(self) -> Summary:
        accuracy = Figure(ACCURACY, self.accuracy)
        columns = {"accuracy": accuracy}
        if self.mce is not None:
            columns["mCE"] = Figure(MCE, self.mce)
        passes = sum(map(len, self.accuracies.values()))
        return Summary(
            n=self.n,
            conditions=Conditions(f"under {self.scope or 'each kind and severity of corruption'}"),
            columns=columns,
            ranked_by="accuracy",
            verdict=accuracy.text,
            caption="Accuracy under corruptions in per cent",
            legend="Under corruptions, figures are means over kinds and severities, in per cent.",
            cost=Cost(forwards_per_image=passes, backwards_per_image=0, seconds=self.seconds),
            warnings=self.warnings,
        )

    def summary(self) -> dict[str, Any]:
        """For JSON. Each kind has a list, in the order of `severities`."""
        return {
            "version": 1,
            "data": self.data,
            "n": self.n,
            "accuracy": self.accuracy,
            "mce": self.mce,
            "severities": self.severities,
            "accuracies": {kind: list(row.values()) for kind, row in self.accuracies.items()},
            "warnings": self.warnings,
        }


def warnings_of(store: CorruptionStore) -> list[str]:
    header = store.header
    warnings = []
    if header.random_model:
        warnings.append(
            "The model is random, and each image was classified on one draw. If that is not "
            "meant, look for dropout that stays on in eval mode."
        )
    accuracy = fmean(record.correct for record in store.records) / header.identity.n
    if accuracy <= 1.5 / header.classes:
        warnings.append(
            f"Accuracy is {accuracy:.1%}, and chance is {1 / header.classes:.1%}. Check the "
            "weights, the normalisation (mean and std), and that the model is for this data set."
        )
    return warnings


def corruptions_of(store: CorruptionStore) -> Corruptions:
    spec = store.header.identity
    suite = spec.suite()
    correct = {(record.kind, record.severity): record.correct for record in store.records}
    accuracies: dict[str, dict[int, float]] = {kind: {} for kind in suite.kinds}
    for kind, severity in suite.parts:
        accuracies[kind][severity] = correct[kind, severity] / spec.n
    mce = None
    if suite.has_mce and suite.is_published:
        errors = {kind: 1 - fmean(row.values()) for kind, row in accuracies.items()}
        mce = fmean(error / ALEXNET_ERRORS[kind] for kind, error in errors.items())
    digests = "".join(record.digest for record in store.records)
    times = [record.seconds for record in store.records if record.seconds is not None]
    return Corruptions(
        data=spec.data,
        n=spec.n,
        accuracies=accuracies,
        mce=mce,
        warnings=warnings_of(store),
        seconds=sum(times) if times else None,
        scope=suite.scope,
        _own_images=sha256(digests.encode()).hexdigest() if suite.is_own else "",
    )


def load_corruptions(path: Path) -> Corruptions:
    store = read_corruptions(path)
    parts = store.header.identity.suite().parts
    if len(store.records) < len(parts):
        raise InputError(
            f"{path} has only {len(store.records)} of {len(parts)} kinds and severities; "
            "run its job again to finish it"
        )
    return corruptions_of(store)
