"""Turns what was noted of single samples into the result's audit and warnings."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robfast.core.norms import Linf
from robfast.core.record import Note, Record
from robfast.core.text import printable
from robfast.data.vision import ClassFolders
from robfast.results.expected import expected_of
from robfast.results.statistics import upper_bound
from robfast.store.store import Store

USEFUL_BOUND = 3  # points of robust accuracy
MASKING = {
    Note.NO_GRADIENT: "are zero or missing",
    Note.NONFINITE_GRADIENT: "are not finite",
    Note.MISLEADING_GRADIENT: "do not predict the change in the margin",
}


class Audit(NamedTuple):
    audited: int  # samples that the race gave up on, and that got a stronger search
    fell: int
    bound: float  # with 95% confidence, that search would break at most this share of all given up

    def points(self, robust_accuracy: float) -> float:
        """The bound, in points of robust accuracy."""
        return math.ceil(1000 * self.bound * robust_accuracy) / 10

    def is_telling(self, robust_accuracy: float) -> bool:
        return bool(self.fell or (self.audited and self.points(robust_accuracy) <= USEFUL_BOUND))

    def verdict(self, robust_accuracy: float) -> str:
        """What was measured."""
        text = f"a stronger search broke {self.fell} of {self.audited} sampled survivors"
        if (points := self.points(robust_accuracy)) > USEFUL_BOUND:
            return text
        return (
            f"{text}; on all of them it would lower robust accuracy by at most {points} points, "
            "with 95% confidence"
        )


def audit_of(records: Sequence[Record]) -> Audit:
    """Close survivors and the others are drawn at different rates, so each group has a bound of its
    own. They share the 5% risk."""
    given_up = [record for record in records if record.robust or Note.AUDITED in record.notes]
    groups = [[r for r in given_up if (Note.CLOSE in r.notes) == close] for close in (True, False)]
    groups, audited, fell, most = [group for group in groups if group], 0, 0, 0.0
    for group in groups:
        drawn = [record for record in group if Note.AUDITED in record.notes]
        # A thin success ends no search, and is as likely to be rounding as a miss.
        broken = sum(Note.AUDIT_SURVIVED not in record.notes for record in drawn)
        most += len(group) * upper_bound(broken, len(drawn), 0.05 / len(groups))
        audited, fell = audited + len(drawn), fell + broken
    return Audit(audited, fell, most / len(given_up) if given_up else 1.0)


def model_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    n, classes = len(records), store.latest.classes
    if expected := expected_of(records):
        yield (
            "The model is random, so its accuracies are means over fresh draws: robust accuracy "
            f"is from {expected[1].low:.1%} to {expected[1].high:.1%}, with 95% confidence. If "
            "that is not meant, look for dropout that stays on in eval mode."
        )
    elif store.is_random:
        yield (
            "The model is random: it gave different outputs for the same image. Do not trust "
            "this figure, since an example may have fooled it by luck. A new `evaluate` averages "
            "over its noise."
        )
    accuracy = sum(record.correct for record in records) / n
    if classes and accuracy <= min(2 / classes, 1 / classes + 0.1) + 0.01:
        yield (
            f"Clean accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. Check that the "
            "weights were loaded, and the normalisation (mean and std, applied once), the pixel "
            "range, the order of the channels, and the numbering of the labels. For an encoder, "
            'use task="embedding".'
        )
    if faulty := [record for record in records if Note.NONFINITE_OUTPUT in record.notes]:
        yield (
            f"The model's output was not finite during the search on {len(faulty)} of {n} "
            f"samples. That is no success and no proof of robustness, and "
            f"{sum(r.robust for r in faulty)} of them are counted as robust."
        )
    if classes and (tied := [record for record in records if record.margin == 0]):
        yield (
            f"The label's logit is tied with the highest other on {len(tied)} of {n} samples. The "
            f"first class wins, as in argmax, so {sum(r.robust for r in tied)} of "
            "them are counted as robust. Look for saturated, rounded or constant output."
        )


def folder_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    if store.task:
        yield from store.task.warnings([r.measured[0] for r in records if r.measured])
    if turned := max(facts.turned_pictures for facts in store.facts):
        yield (
            f"{turned} of the pictures have an EXIF rotation. They were read as stored, as "
            "torchvision reads them. If the model expects them upright, rotate the files."
        )
    if not (fields := next((f.class_folders for f in store.facts if f.class_folders), None)):
        return
    (labels, are_named, empty), classes = ClassFolders(**fields), store.latest.classes
    if are_named and len(labels) != classes:
        yield (
            f"There are {len(labels)} class folders and {classes} logits. Labels follow the "
            "folders' sorted order, so a missing one shifts those after it. Name each folder by "
            "its class's number, or add an empty one for each missing class."
        )
    elif are_named and empty:
        yield (
            f"The folder {printable(empty[0])} has no picture, and holds the place of class "
            f"{labels[empty[0]]} of {classes}. If it is no class, the labels are shifted."
        )
    places = {labels[name]: place for place, name in enumerate(sorted(labels))}
    fitting = sum(places.get(r.label) == (r.label if r.correct else r.target) for r in records)
    if fitting > 1.5 * sum(record.correct for record in records) + 2:
        yield (
            f"Clean accuracy would be {fitting / len(records):.1%} with the folders numbered in "
            "sorted order, as ImageFolder numbers them. If the model was trained so, put the same "
            "letter before every folder's name."
        )


def lowest(records: Sequence[Record], *doubts: Note) -> str:
    """Robust accuracy, were the survivors with one of these notes to fall."""
    return f"{sum(r.robust and r.notes.isdisjoint(doubts) for r in records) / len(records):.1%}"


def attack_warnings(records: Sequence[Record], audit: Audit, store: Store) -> Iterator[str]:
    visible = min(facts.visible_share for facts in store.facts)
    whose, other = ("surrogate's ", "closer ") if store.spec.surrogate else ("", "")
    counts = Counter(note for record in records for note in record.notes)
    # If every survivor went to Square, the next warning says more.
    if visible < 1 and (
        counts.keys().isdisjoint(MASKING)
        or any(r.robust and r.notes.isdisjoint(MASKING) for r in records)
    ):
        yield (
            f"The model hides a part of its gradient: about {1 - visible:.0%} of how its output "
            "moves is not in it, and no bridge was found. If that part could be used like the "
            f"rest, robust accuracy would be near {lowest(records, Note.IN_DOUBT, *MASKING)}. Mend "
            "its backward pass, or give a `surrogate` that has the whole gradient."
        )
    for note in filter(counts.__contains__, MASKING):
        used = {
            "RayS" if Note.LABELS_ONLY in r.notes else "Square" for r in records if note in r.notes
        }
        fallback = " or ".join(sorted(used))
        yield (
            f"Gradient masking on {counts[note]} of {len(records)} samples: the {whose}gradients "
            f"{MASKING[note]}. They went to a weaker attack that needs no gradient ({fallback}), "
            f"so robust accuracy may be overstated, and as low as {lowest(records, *MASKING)}. "
            f"A {other}surrogate may help."
        )
    if count := counts[Note.LABELS_ONLY]:
        yield (
            f"The model's scores never moved on {count} samples, so there RayS took Square's "
            "place. It needs only the predicted class, and is weaker still."
        )
    blind = [r for r in records if r.had_slope is False and r.robust]
    if store.task:
        blind = [r for r in blind if r.measured and store.task.counts(r.measured[0])]
    if count := sum(record.notes.isdisjoint(MASKING) for record in blind):
        yield (
            f"The gradients are zero or not finite on {count} of the samples left robust, so "
            "gradient attacks prove nothing of them. The default attack sends those to Square."
        )
    if count := sum(r.robust and Note.CONSTANT_SCORES in r.notes for r in records):
        yield (
            f"The model's output never moved under Square on {count} of the samples left robust, "
            f"so robust accuracy may be as low as {lowest(records, Note.CONSTANT_SCORES)}. Give "
            "logits in place of one-hot or rounded outputs, or a `surrogate`."
        )
    region = store.threat.region
    if region and region.levels and (count := sum(r.robust and r.margin < 0 for r in records)):
        yield (
            f"{count} of the samples left robust fall at a level that float32 puts just outside "
            f"the ball. To allow it, add {2e-7 * store.threat.bounds.span:.0e} to eps."
        )
    if audit.fell:
        robust = sum(record.robust for record in records) / len(records)
        yield (
            f"The race missed some samples. In its audit, {audit.verdict(robust)}. "
            "Run robfast's `evaluate` with the effort 'thorough', or add 'autoattack' to that."
        )


def warnings_of(store: Store, audit: Audit) -> list[str]:
    records, eps, (low, high) = list(store.records.values()), store.threat.eps, store.threat.bounds
    found = [*folder_warnings(store, records), *model_warnings(store, records)]
    found += attack_warnings(records, audit, store)
    if (error := store.latest.gradient_error) and any(Note.NO_GRADIENT in r.notes for r in records):
        found.append(f"The model has no gradient because of this: {printable(error)}")
    if isinstance(store.threat, Linf) and high - low >= 10 and 0 < eps < (high - low) / 1000:
        found.append(
            f"eps is in the pixels' units, and {eps:.3g} is a tiny part of [{low:g}, {high:g}]. "
            f"Did you mean {eps * (high - low):.3g}?"
        )
    return found
