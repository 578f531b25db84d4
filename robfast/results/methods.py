"""A paper's methods paragraph, from what one or several runs recorded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from robfast.attacks.square import Square
from robfast.core.job_spec import StoredAttack
from robfast.core.record import Note
from robfast.core.tasks import Regression, Segmentation, Task
from robfast.results.findings import MASKING, audit_of
from robfast.results.references import REFERENCES
from robfast.results.work_done import (
    fallbacks,
    fitted_cascade,
    had_gradients,
    query_budget,
    unreached,
)
from robfast.store.store import Store

ATTACKS = {
    "ACG": ("Auto Conjugate Gradient", "yamamura2022diversified"),
    "APGD": ("APGD", "croce2020reliable"),
    "CR": ("Constraint Relaxation", "pan2025efficient"),
    "FAB": ("targeted FAB", "croce2020minimally"),
    "FGSM": ("FGSM", "goodfellow2015explaining"),
    "PGD": ("PGD", "madry2018towards"),
    "PacedSquare": (
        "a random search on the scores after Square Attack",
        "andriushchenko2020square",
    ),
    "RayS": ("a search on the predicted class alone after RayS", "chen2020rays"),
    "Square": ("Square Attack", "andriushchenko2020square"),
    "UntargetedFAB": ("FAB", "croce2020minimally"),
}


class Cite(NamedTuple):
    key: str


Words = list[str | Cite]
SQUARE = Cite("andriushchenko2020square")
PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
WILSON: Words = [
    *("Intervals are 95% Wilson intervals", Cite("wilson1927probable")),
    " for the choice of test images.",
]


class Paragraph(NamedTuple):
    """Citations are kept apart from the text, some of which is the user's."""

    words: Words

    @property
    def keys(self) -> list[str]:
        return sorted({word.key for word in self.words if isinstance(word, Cite)})

    def rendered(self, escape: Callable[[str], str], cite: Callable[[str], str]) -> str:
        return "".join(cite(w.key) if isinstance(w, Cite) else escape(w) for w in self.words)

    def text(self, escape: Callable[[str], str] = str) -> str:
        """With its list of references."""
        body = self.rendered(escape, lambda key: f" ({REFERENCES[key].short})")
        return "\n".join([body, "", *(f"- {REFERENCES[key]}" for key in self.keys)]) + "\n"

    def bibtex(self) -> str:
        return "\n\n".join(REFERENCES[key].bibtex(key) for key in self.keys) + "\n"


def listed(items: Iterable[object]) -> str:
    *first, last = dict.fromkeys(map(str, items))
    return f"{', '.join(first)} and {last}" if first else last


def span(numbers: Iterable[float]) -> str:
    low, *_, high = sorted([*numbers] * 2)
    return " to ".join(dict.fromkeys(f"{number:,.0f}" for number in (low, high)))


def scope(found: Sequence[object]) -> str:
    """`found` says of each run whether a sentence is true of it."""
    return "" if all(found) else f" in {sum(map(bool, found))} of the {len(found)} runs"


def uses(run: Store, *kinds: str) -> bool:
    cascade = fitted_cascade(run)
    return any(attack.kind in kinds for attack in cascade[: len(cascade) - unreached(run)])


def attack_words(attack: StoredAttack, norms: set[str]) -> Words:
    if attack.kind == "Race":
        return [f"robfast's race attack at {attack.settings['effort']} effort"]
    if attack.kind not in ATTACKS:
        return [attack.text]
    title, key = ATTACKS[attack.kind]
    words: Words = [title, Cite(key)]
    if attack.kind == "APGD" and "L1" in norms:
        words += [" and its L1 form", Cite("croce2021mind")]
    settings = ", ".join(f"{name}={value}" for name, value in attack.settings.items())
    return [*words, f" with {query_budget(attack) or settings}"]


def measured_by(run: Store) -> str:
    if run.task and run.is_graded:
        return f"the {run.task.quantities[run.task.headline].title} under attack"
    return ""


def task_sentences(task: Task) -> Iterator[str]:
    yield from task.description()
    if task.is_graded and task.limit is not None:
        yield f"An image is robust if its {task.value_title} does not cross {task.limit:g}."


def tasks(runs: Sequence[Store]) -> Iterator[Words]:
    own = [[*task_sentences(r.objective)] if isinstance(r.objective, Task) else [] for r in runs]
    for sentence in dict.fromkeys(sentence for sentences in own for sentence in sentences):
        yield [f"{sentence[:-1]}{scope([sentence in sentences for sentences in own])}."]
    if any(found := [run.latest.own_labels for run in runs]):
        yield [f"The model's own outputs on the clean images served as the labels{scope(found)}."]


def races(runs: Sequence[Store]) -> Iterator[Words]:
    raced = [run for run in runs if uses(run, "Race") and had_gradients(run)]
    opening: Words = ["The race runs projected gradient ascent", Cite("madry2018towards")]
    if any(run.threat.norm == "L0" for run in raced):
        yield [
            "In L0, a pixel counts once for all its channels; the race steps to the best pixels "
            "for a sum of gradients, and then swaps pixels as Sparse-RS does",
            *(Cite("croce2022sparse"), "."),
        ]
    if any(run.threat.norm == "patch" for run in raced):
        yield ["For a patch, short gradient runs at each position chose where longer ones ran."]
    if counted := [run for run in raced if not (run.is_graded or run.threat.is_discrete)]:
        one, many = ("wrong class", "classes")
        if not any(run.objective.has_classes for run in counted):
            one, many = "label", "labels"
        yield [
            *opening,
            *(f" on the margin of each nearby {one}", Cite("gowal2019alternative")),
            *(", and gives longer runs, some in a relaxed ball", Cite("pan2025efficient")),
            f", to the {many} that are closest to success.",
        ]
    if graded := [run.task for run in raced if run.is_graded]:
        has_targets = any(isinstance(task, Regression) for task in graded)
        yield [
            *opening,
            " on every image, with no stop at a first success",
            "; short trials choose the output and the sign of its error." if has_targets else ".",
        ]
    if any(isinstance(run.task, Segmentation) and had_gradients(run) for run in runs):
        yield ["The gradient was that of a sigmoid of each pixel's margin."]


def threats_and_goals(runs: Sequence[Store]) -> str:
    """A goal or task that all the runs share is named once."""
    if len(goals := {str(run.objective) for run in runs}) > 1:
        return listed(run.title for run in runs)
    return ", ".join(filter(None, (listed(run.threat for run in runs), *goals)))


def cascades(runs: Sequence[Store]) -> Iterator[Words]:
    alike: dict[tuple[str, ...], list[Store]] = {}
    for run in runs:
        if unreached(run) < len(fitted_cascade(run)):
            alike.setdefault(tuple(a.text for a in fitted_cascade(run)), []).append(run)
    if not alike:
        yield ["There was nothing to attack, so no attack ran."]
    norms = {run.threat.norm for run in runs}
    for number, group in enumerate(alike.values()):
        attacks = fitted_cascade(group[0])
        reached = len(attacks) - min(unreached(run) for run in group)
        words: Words = ["In other runs we used " if number else "We ran "]
        words += attack_words(attacks[0], norms)
        for attack in attacks[1:reached]:
            words += ["; then, on the images left, ", *attack_words(attack, norms)]
        if reached < len(attacks):
            words.append("; no image was left for any further attack")
        yield [*words, "."]
    mixed = [run.mixes_revisions for run in runs]
    if any(mixed):
        yield [f"Some images were finished by an earlier revision of the attack{scope(mixed)}."]


def what_was_run(runs: Sequence[Store]) -> Iterator[Words]:
    versions = listed(facts.robfast for run in runs for facts in run.facts)
    ranges = {run.threat.bounds for run in runs}
    yield [
        f"We measured {listed(measured_by(run) or 'robust accuracy' for run in runs)} "
        f"with robfast {versions} on "
        f"{span(len(run.records) for run in runs)} test images with pixels in "
        f"{listed(sorted(ranges))}, under "
        f"{threats_and_goals(runs)}."
    ]
    yield from tasks(runs)
    yield from narrowings(runs)
    yield from cascades(runs)
    yield from races(runs)


def limits_of(run: Store) -> Iterator[str]:
    if not (region := run.threat.region):
        return
    if (radii := region.radii) is not None:
        free = radii[radii > 0]
        if len(free) < radii.numel():
            yield f"A mask let only {len(free) / radii.numel():.1%} of an image's elements change"
        if len(free) and free.min() < free.max():
            yield f"Each element had its own radius, from {free.min():.4g} to {free.max():.4g}"
    if region.low is not None:
        yield "Each element was kept within its own range"
    if region.levels:
        yield f"Examples were kept to {region.levels} evenly spaced levels"


def narrowings(runs: Sequence[Store]) -> Iterator[Words]:
    limits = [list(limits_of(run)) for run in runs]
    for limit in dict.fromkeys(limit for own in limits for limit in own):
        yield [f"{limit}{scope([limit in own for own in limits])}."]


def queries(runs: Sequence[Store]) -> Iterator[Words]:
    """Those that an attack turns to by itself."""
    if any(found := [any(Note.LABELS_ONLY in r.notes for r in s.records.values()) for s in runs]):
        yield [
            f"Where the scores never moved{scope(found)}, the last resort was a search after RayS",
            *(Cite("chen2020rays"), "."),
        ]
    if any(found := [not (had_gradients(run) or fallbacks(run)) for run in runs]):
        yield [f"The model gave no gradient{scope(found)}, so only random points were tried."]
    if any(found := [not had_gradients(run) and fallbacks(run) > 0 for run in runs]):
        yield [
            f"The model gave no gradient{scope(found)}, so the search rested on Square Attack",
            *(SQUARE, ", which needs none and is weaker."),
        ]
    counts = [fallbacks(r) * (had_gradients(r) and uses(r, "Race", "Closest")) for r in runs]
    if any(counts):
        budget = f" with up to {Square.queries:,} queries" * all(not r.is_curve for r in runs)
        yield [
            f"On {span(filter(None, counts))} of the images{scope(counts)} the gradients were "
            "missing or misleading, so Square Attack",
            *(SQUARE, f"{budget} was the fallback there."),
        ]
    found = [
        uses(run, "Race")
        and not (run.is_random or run.is_graded)
        and bool(
            run.latest.bridges
            or run.spec.surrogate
            or any(facts.visible_share < 1 for facts in run.facts)
        )
        for run in runs
    ]
    if any(found):
        yield [
            f"As the gradient was not wholly the model's own{scope(found)}, any image that it "
            "left unbroken then got queries in the manner of Square Attack",
            *(SQUARE, ", from the best point found and while they gained."),
        ]


def tunings(runs: Sequence[Store]) -> Iterator[Words]:
    """Any worker's, in any invocation."""
    if any(found := [any(facts.soft_slopes for facts in run.facts) for run in runs]):
        yield [
            "Some steps softened the slopes of piecewise-linear activations in the backward "
            f"pass{scope(found)}."
        ]
    used = [{facts.tuning for facts in run.facts} - {"off"} for run in runs]
    if names := sorted(set[str]().union(*used)):
        reduced = [name for word, name in PRECISIONS.items() if word in "+".join(names)]
        yield [
            f"The search used a faster copy of the model{scope(used)} (tuning {listed(names)})",
            f", in reduced precision ({listed(reduced)})." if reduced else ".",
        ]
    if any(found := [any(facts.tf32 for facts in run.facts) for run in runs]):
        yield [f"The search allowed TF32 arithmetic{scope(found)}."]


def adaptations(runs: Sequence[Store]) -> Iterator[Words]:
    bridges = [run.latest.bridges for run in runs]
    if any(bridges):
        operations = listed(site.partition(" at ")[0] for sites in bridges for site in sites)
        yield [
            f"Operations without a useful gradient ({operations}) were approximated backward"
            f"{scope(bridges)}, with BPDA",
            Cite("athalye2018obfuscated"),
            ".",
        ]
    surrogates = [run.spec.surrogate for run in runs]
    if any(surrogates):
        yield [f"Gradients came from a surrogate model{scope(surrogates)}."]
    yield from queries([r for r in runs if r.latest.access == "gradients"])
    yield from tunings(runs)
    if any(found := [run.records[0].hits for run in runs]):
        yield [
            f"The model is random{scope(found)}, so the attack averaged over its noise",
            *(Cite("athalye2018obfuscated"), ", and accuracies are means over fresh draws."),
        ]
    if any(graded := [run.is_graded for run in runs]):
        yield [
            f"Each image kept its worst point within the threat model{scope(graded)}, and the "
            "figures are those of the unmodified model at these points, at its own precision."
        ]
    if not all(is_random or run.is_graded for is_random, run in zip(found, runs, strict=True)):
        which = "Otherwise an" if any(found) or any(graded) else "An"
        yield [
            f"{which} image counts as broken only if an example within the threat model fools the "
            "unmodified model at its own precision."
        ]


def evidence(runs: Sequence[Store]) -> Iterator[Words]:
    def passes(run: Store, kind: str) -> float:
        total: int = sum(getattr(part, kind) for part in [run.overhead, *run.records.values()])
        return total / len(run.records)

    forwards, backwards = (span(passes(run, k) for run in runs) for k in ("forwards", "backwards"))
    seeds = sorted({run.spec.seed for run in runs})
    yield [
        f"With the seed{'s' * (len(seeds) > 1)} {listed(seeds)}, a run took {forwards} forward and "
        f"{backwards} backward passes per image."
    ]
    audit = audit_of([record for run in runs for record in run.records.values()])
    if audit.audited:
        words: Words = [
            f"As an audit{' over all runs' * (len(runs) > 1)}, a stronger search on "
            f"{audit.audited} of the survivors, chosen at random with a preference for the "
            f"closest, broke {audit.fell or 'none'}"
        ]
        # Several runs may audit the same image, so their sum has no bound.
        if len(runs) == 1 and audit.bound <= 0.1:
            words += [
                f"; with 95% confidence it would break at most {audit.bound:.1%} of all survivors",
                Cite("clopper1934use"),
            ]
        yield [*words, "."]
    masking = {*MASKING, Note.IN_DOUBT}
    doubts = (sum(r.robust and bool(r.notes & masking) for r in s.records.values()) for s in runs)
    if most := max(doubts):
        yield [f"Gradients were unreliable on up to {most} of the images that a run left robust."]
    if any(run.is_graded for run in runs):
        yield ["A stronger attack may find worse points, so the figures are no certificate."]
    else:
        yield ["Robust accuracy is an upper bound, not a certificate."]


def methods_of(runs: Sequence[Store], more: Iterable[str | Words] = ()) -> Paragraph:
    """`more` sentences go last. Give `WILSON` only where those intervals are shown."""
    sentences: list[Words] = [*what_was_run(runs), *adaptations(runs), *evidence(runs)]
    sentences += [[sentence] if isinstance(sentence, str) else sentence for sentence in more]
    return Paragraph([word for sentence in sentences for word in [" ", *sentence]][1:])
