"""Turns what was noted of single samples into the result's audit and warnings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from robfast.core.norms import Linf
from robfast.core.record import Note, Record
from robfast.core.text import printable
from robfast.core.threat import Threat
from robfast.data.vision import ClassFolders
from robfast.results.audit_text import failed_rows, verdict_text
from robfast.results.statistics import upper_bound
from robfast.store.store import Store

USEFUL_BOUND = 3  # points of robust accuracy
MASKING = {
    Note.NO_GRADIENT: "are zero or missing",
    Note.NONFINITE_GRADIENT: "are not finite",
    Note.MISLEADING_GRADIENT: "do not predict the change in the margin",
}


class Audit(NamedTuple):
    """The race's self-check. `robfast.audit` is another thing, with attacks of its own."""

    audited: int  # samples that the race gave up on, and that got a stronger search
    fell: int
    bound: float  # with 95% confidence, that search would break at most this share of the survivors

    def points(self, robust_accuracy: float) -> float:
        """The bound, in points of robust accuracy."""
        return math.ceil(1000 * self.bound * robust_accuracy) / 10

    def is_telling(self, robust_accuracy: float) -> bool:
        return bool(self.fell or (self.audited and self.points(robust_accuracy) <= USEFUL_BOUND))

    def verdict(self, robust_accuracy: float) -> str:
        """What was measured."""
        text = f"a stronger search broke {self.fell} of {self.audited} sampled survivors"
        points = self.points(robust_accuracy)
        if points > USEFUL_BOUND:
            return text
        return (
            f"{text}; on all of them it would lower robust accuracy by at most {points} points, "
            "with 95% confidence"
        )


def audit_groups(records: Iterable[Record]) -> tuple[list[Record], list[Record]]:
    """The samples that the race gave up on narrowly, and the others that it gave up on."""
    given_up = [record for record in records if record.robust or Note.AUDITED in record.notes]
    close = [record for record in given_up if Note.CLOSE in record.notes]
    others = [record for record in given_up if Note.CLOSE not in record.notes]
    return close, others


def fell_to_audit(record: Record) -> bool:
    """A thin success ends no search, and is as likely to be rounding as a miss."""
    return Note.AUDITED in record.notes and Note.AUDIT_SURVIVED not in record.notes


def due_for_audit(records: Iterable[Record]) -> list[Record]:
    """The survivors that have not had the audit's search, though it broke one like them."""
    close, others = audit_groups(records)
    suspects = []
    if any(map(fell_to_audit, others)):  # so closeness says little on this model
        suspects = close + others
    elif any(map(fell_to_audit, close)):
        suspects = close
    return [record for record in suspects if record.notes.isdisjoint({Note.AUDITED, *MASKING})]


def audit_of(records: Sequence[Record]) -> Audit:
    """Close survivors and the others are drawn at different rates, so each group has a bound of its
    own. They share the 5% risk."""
    groups = [group for group in audit_groups(records) if group]
    audited = 0
    fell = 0
    most = 0.0  # that the stronger search would still break
    for group in groups:
        drawn = sum(Note.AUDITED in record.notes for record in group)
        broken = sum(map(fell_to_audit, group))
        most_in_group = len(group) * upper_bound(broken, drawn, 0.05 / len(groups))
        most += min(most_in_group - broken, len(group) - drawn)
        audited += drawn
        fell += broken
    left = sum(map(len, groups)) - fell
    return Audit(audited, fell, most / left if left else 1.0)


def model_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    n = len(records)
    classes = store.latest.classes
    if all(record.hits for record in records):
        yield (
            "The model is random, so its accuracies are means over fresh draws. If that is not "
            "meant, look for dropout that stays on in eval mode."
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
    faulty = [record for record in records if Note.NONFINITE_OUTPUT in record.notes]
    if faulty:
        yield (
            f"The model's output was not finite during the search on {len(faulty)} of {n} "
            f"samples. That is no success and no proof of robustness, and "
            f"{sum(r.robust for r in faulty)} of them are counted as robust."
        )
    tied = [record for record in records if record.margin == 0]
    if classes and tied:
        yield (
            f"The label's logit is tied with the highest other on {len(tied)} of {n} samples. The "
            f"first class wins, as in argmax, so {sum(r.robust for r in tied)} of "
            "them are counted as robust. Look for saturated, rounded or constant output."
        )


def data_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    if store.task:
        yield from store.task.warnings([r.measured[0] for r in records if r.measured])
    turned = max(facts.turned_pictures for facts in store.facts)
    if turned:
        yield (
            f"{turned} of the pictures have an EXIF rotation. They were read as stored, as "
            "torchvision reads them. If the model expects them upright, rotate the files."
        )
    fields = next((facts.class_folders for facts in store.facts if facts.class_folders), None)
    if fields:
        yield from class_folder_warnings(ClassFolders(**fields), store.latest.classes, records)


def class_folder_warnings(
    folders: ClassFolders, classes: int | None, records: Sequence[Record]
) -> Iterator[str]:
    labels, are_named, empty, _ = folders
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
            "sorted order, as ImageFolder numbers them. If the model was trained so, give "
            "--logits sorted."
        )


def accuracy_without(records: Sequence[Record], *doubts: Note) -> str:
    """Robust accuracy, were the survivors with one of these notes to fall."""
    return f"{sum(r.robust and r.notes.isdisjoint(doubts) for r in records) / len(records):.1%}"


def proxy_warnings(store: Store, masked: Sequence[Record]) -> Iterator[str]:
    """`masked` samples outlasted the proxies, and then had no useful gradient of their own."""
    is_hidden = masked or any(facts.visible_share < 1 for facts in store.facts)
    if not is_hidden:
        return
    warning = (
        "The model's own gradient is masked, so the figure rests on attacks through proxies. An "
        "attack written for this defence may find more."
    )
    missed = sum(record.broken and record.proxy is None for record in masked)
    if missed and not store.is_curve:  # where queries may only have come a little closer
        warning += f" Queries broke {missed} of the samples that they left; give a `surrogate`."
    yield warning


def masking_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    masked = [record for record in records if not record.notes.isdisjoint(MASKING)]
    if store.latest.proxies:
        yield from proxy_warnings(store, masked)
        return
    unmasked_survivors = [r for r in records if r.robust and r.notes.isdisjoint(MASKING)]
    visible = min(facts.visible_share for facts in store.facts)
    # If every survivor went to Square, the next warning says more.
    if visible < 1 and (unmasked_survivors or not masked):
        yield (
            f"The model hides a part of its gradient: about {1 - visible:.0%} of how its output "
            "moves is not in it, and no bridge or proxy made up for that. Mend its backward pass, "
            "or give a `surrogate` that has the whole gradient."
        )
    gradients = "surrogate's gradients" if store.spec.surrogate else "gradients"
    remedy = "A closer surrogate" if store.spec.surrogate else "A surrogate"
    for note, fault in MASKING.items():
        noted = [record for record in masked if note in record.notes]
        if not noted:
            continue
        fallbacks = {"RayS" if Note.LABELS_ONLY in record.notes else "Square" for record in noted}
        yield (
            f"Gradient masking on {len(noted)} of {len(records)} samples: the {gradients} {fault}. "
            "They went to a weaker attack that needs no gradient "
            f"({' or '.join(sorted(fallbacks))}), so robust accuracy may be overstated, and as low "
            f"as {accuracy_without(records, *MASKING)}. {remedy} may help."
        )
    by_labels = sum(Note.LABELS_ONLY in record.notes for record in records)
    if by_labels:
        yield (
            f"The model's scores never moved on {by_labels} samples, so there RayS took Square's "
            "place. It needs only the predicted class, and is weaker still."
        )
    blind = [record for record in unmasked_survivors if record.had_slope is False]
    if store.task:
        blind = [r for r in blind if r.measured and store.task.is_counted(r.measured[0])]
    if blind:
        advice = "The default attack sends those to Square."
        if store.is_random:
            advice = "Give a `surrogate` that has a gradient."
        yield (
            f"The gradients are zero or not finite on {len(blind)} of the samples left robust, so "
            f"gradient attacks prove nothing of them. {advice}"
        )


def transfer_warnings(store: Store, records: Sequence[Record]) -> Iterator[str]:
    visible = min(facts.visible_share for facts in store.facts)
    if visible < 1:
        yield (
            f"A surrogate hides a part of its gradient: about {1 - visible:.0%} of how its output "
            "moves is not in it. Mend its backward pass, or give another."
        )
    blind = sum(record.robust and record.had_slope is False for record in records)
    if blind:
        yield (
            f"The surrogates' gradients are zero or not finite on {blind} of the samples left "
            "robust, so those were not attacked. Give another surrogate."
        )


def attack_warnings(store: Store, records: Sequence[Record], audit: Audit) -> Iterator[str]:
    survivors = [record for record in records if record.robust]
    unmoved = sum(Note.CONSTANT_SCORES in record.notes for record in survivors)
    if unmoved:
        lowest = accuracy_without(records, Note.CONSTANT_SCORES)
        yield (
            f"The model's output never moved under Square on {unmoved} of the samples left robust, "
            f"so robust accuracy may be as low as {lowest}. "
            "Give logits in place of one-hot or rounded outputs, or a `surrogate`."
        )
    if due_for_audit(records):
        verdict = audit.verdict(len(survivors) / len(records))
        yield (
            f"The race missed some samples. In its self-check, {verdict}. To give that search to "
            "the others like them, run the job again, with at least the effort 'standard'."
        )
    if store.audit and failed_rows(store.audit):
        yield verdict_text(store.audit)
    error = store.latest.gradient_error
    if error and any(Note.NO_GRADIENT in record.notes for record in records):
        yield f"The model has no gradient because of this: {printable(error)}"


def threat_warnings(threat: Threat) -> Iterator[str]:
    span = threat.bounds.span
    if isinstance(threat, Linf) and span >= 10 and 0 < threat.eps < span / 1000:
        yield (
            f"eps is in the pixels' units, and {threat.eps:.3g} is a tiny part of {threat.bounds}. "
            f"Did you mean {threat.eps * span:.3g}?"
        )


def warnings_of(store: Store, audit: Audit) -> list[str]:
    records = list(store.records.values())
    gradient_warnings = transfer_warnings if store.latest.access == "none" else masking_warnings
    return [
        *data_warnings(store, records),
        *model_warnings(store, records),
        *gradient_warnings(store, records),
        *attack_warnings(store, records, audit),
        *threat_warnings(store.threat),
    ]
