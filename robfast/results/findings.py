"""Turns what was noted of single samples into the result's audit and warnings."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robfast.core.record import Note, Record
from robfast.results.statistics import upper_bound
from robfast.results.store import Store

FEWEST_AUDITED = 30  # with fewer, even no fall leaves a tenth of the survivors in doubt
MASKING = {
    Note.NO_GRADIENT: "are zero or missing",
    Note.NONFINITE_GRADIENT: "are not finite",
    Note.MISLEADING_GRADIENT: "do not predict the change in the margin",
}


class Audit(NamedTuple):
    audited: int  # samples that the race gave up on, and that got a stronger search
    fell: int
    bound: float  # with 95% confidence, that search would break at most this share of all given up

    def verdict(self, robust_accuracy: float) -> str:
        """What was measured, in points of robust accuracy."""
        if self.audited < FEWEST_AUDITED:
            reading = "too few to tell" + " how many more would" * bool(self.fell)
        else:
            points = math.ceil(1000 * self.bound * robust_accuracy) / 10
            reading = (
                f"on all of them it would lower robust accuracy by at most {points} points, "
                "with 95% confidence"
            )
        return f"a stronger search broke {self.fell} of {self.audited} sampled survivors; {reading}"


def audit_of(records: Sequence[Record]) -> Audit:
    audited = [record for record in records if Note.AUDITED in record.notes]
    # A thin success ends no search, and is as likely to be rounding as a miss.
    fell = sum(Note.AUDIT_SURVIVED not in record.notes for record in audited)
    return Audit(len(audited), fell, upper_bound(fell, len(audited)))


def model_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    n, classes = len(records), store.fact("classes")
    if any(facts["random_model"] for facts in store.facts):
        yield (
            "The model is random: it gave different outputs for the same image. Do not trust "
            "this figure. An example may have fooled it by luck, and no attack here averages over "
            "its noise. If that is not meant, look for dropout that stays on in eval mode."
        )
    accuracy = sum(record.correct for record in records) / n
    if classes and accuracy <= min(2 / classes, 1 / classes + 0.1) + 0.01:
        yield (
            f"Clean accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. Check that the "
            "weights were loaded, and the normalisation (mean and std, applied once), the pixel "
            "range, the order of the channels, and the numbering of the labels."
        )
    if faulty := [record for record in records if Note.NONFINITE_OUTPUT in record.notes]:
        yield (
            f"The model's output was not finite during the search on {len(faulty)} of {n} "
            f"samples. That is no success and no proof of robustness, and "
            f"{sum(r.robust for r in faulty)} of them are counted as robust."
        )
    if tied := [record for record in records if record.margin == 0]:
        yield (
            f"The label's logit is tied with the highest other on {len(tied)} of {n} samples. The "
            f"first class wins, as in argmax, so {sum(r.robust for r in tied)} of "
            "them are counted as robust. Look for saturated, rounded or constant output."
        )


def attack_warnings(records: Sequence[Record], audit: Audit) -> Iterator[str]:
    counts = Counter(note for record in records for note in record.notes)
    for note in filter(counts.__contains__, MASKING):
        yield (
            f"Gradient masking on {counts[note]} of {len(records)} samples: the gradients "
            f"{MASKING[note]}. They went to the Square attack, which is weaker, so robust accuracy "
            "may be overstated."
        )
    blind = (r for r in records if r.had_slope is False and r.robust)
    if count := sum(record.notes.isdisjoint(MASKING) for record in blind):
        yield (
            f"The gradients are zero or not finite on {count} of the samples left robust, so "
            "gradient attacks prove nothing of them. The default attack sends those to Square."
        )
    if audit.fell:
        robust = sum(record.robust for record in records) / len(records)
        yield (
            f"The race missed some samples. In its audit, {audit.verdict(robust)}. "
            "Use the effort 'thorough', or add 'autoattack' to it."
        )


def warnings_of(store: Store, audit: Audit) -> list[str]:
    records, eps, (low, high) = list(store.records.values()), store.threat.eps, store.threat.bounds
    found = [*model_warnings(store, records), *attack_warnings(records, audit)]
    if high - low >= 10 and 0 < eps < (high - low) / 1000:
        found.append(
            f"eps is in the pixels' units, and {eps:.3g} is a tiny part of [{low:g}, {high:g}]. "
            f"Did you mean {eps * (high - low):.3g}?"
        )
    return found
