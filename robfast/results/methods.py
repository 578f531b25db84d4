"""A paper's methods paragraph, from what one or several runs recorded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.square import Square
from robfast.attacks.transfer import moves_pictures
from robfast.core.job_spec import StoredAttack
from robfast.core.record import Note
from robfast.core.tasks import Regression, Segmentation, Task
from robfast.results import audit_text
from robfast.results.findings import MASKING, audit_of
from robfast.results.proxies import proxies_of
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

TELLING_BOUND = 0.1  # of the survivors; the race's self-check is not mentioned with a looser one


class Cite(NamedTuple):
    key: str


Words = list[str | Cite]
SQUARE = Cite("andriushchenko2020square")
PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
WILSON: Words = [
    "Intervals are 95% Wilson intervals",
    Cite("wilson1927probable"),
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
    values = list(numbers)
    low = f"{min(values):,.0f}"
    high = f"{max(values):,.0f}"
    return low if low == high else f"{low} to {high}"


def scope(holds: Sequence[object]) -> str:
    """`holds` says of each run whether a sentence is true of it."""
    count = sum(1 for value in holds if value)
    return "" if count == len(holds) else f" in {count} of the {len(holds)} runs"


def scoped(sentences_by_run: Sequence[list[str]]) -> Iterator[Words]:
    """Each sentence once, with the runs that it is true of."""
    for sentence in dict.fromkeys(chain.from_iterable(sentences_by_run)):
        holds = [sentence in sentences for sentences in sentences_by_run]
        yield [f"{sentence.removesuffix('.')}{scope(holds)}."]


def uses(run: Store, *kinds: str) -> bool:
    cascade = fitted_cascade(run)
    return any(attack.kind in kinds for attack in cascade[: len(cascade) - unreached(run)])


def attack_words(attack: StoredAttack, norms: set[str]) -> Words:
    if attack.kind == "Race":
        return [f"robfast's race attack at {attack.settings['effort']} effort"]
    if attack.kind == "Transfer":
        return [f"a transfer attack of {attack.settings['steps']} steps"]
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


def task_sentences(run: Store) -> Iterator[str]:
    task = run.objective
    if isinstance(task, Task):
        yield from task.description()
        if task.is_graded and task.limit is not None:
            yield f"An image is robust if its {task.value_title} does not cross {task.limit:g}."
    if run.latest.own_labels:
        yield "The model's own outputs on the clean images served as the labels."


def races(runs: Sequence[Store]) -> Iterator[Words]:
    raced = [run for run in runs if uses(run, "Race") and had_gradients(run)]
    opening: Words = ["The race runs projected gradient ascent", Cite("madry2018towards")]
    if any(run.threat.norm == "L0" for run in raced):
        yield [
            "In L0, a pixel counts once for all its channels; the race steps to the best pixels "
            "for a sum of gradients, and then swaps pixels as Sparse-RS does",
            Cite("croce2022sparse"),
            ".",
        ]
    if any(run.threat.norm == "patch" for run in raced):
        yield ["For a patch, short gradient runs at each position chose where longer ones ran."]
    counted = [run for run in raced if not (run.is_graded or run.threat.is_discrete)]
    if counted:
        has_classes = any(run.objective.has_classes for run in counted)
        yield [
            *opening,
            f" on the margin of each nearby {'wrong class' if has_classes else 'label'}",
            Cite("gowal2019alternative"),
            ", and gives longer runs, some in a relaxed ball",
            Cite("pan2025efficient"),
            f", to the {'classes' if has_classes else 'labels'} that are closest to success.",
        ]
    graded = [run.task for run in raced if run.is_graded]
    if graded:
        has_targets = any(isinstance(task, Regression) for task in graded)
        yield [
            *opening,
            " on every image, with no stop at a first success",
            "; short trials choose the output and the sign of its error." if has_targets else ".",
        ]
    if any(isinstance(run.task, Segmentation) and had_gradients(run) for run in runs):
        yield ["The gradient was that of a sigmoid of each pixel's margin."]


def transfers(runs: Sequence[Store]) -> Iterator[Words]:
    transferred = [run for run in runs if run.latest.access == "none" and uses(run, "Transfer")]
    if not transferred:
        return
    counts = span(len(str(run.spec.surrogate).split(",")) for run in transferred)
    sources = "one surrogate model" if counts == "1" else f"the mean of {counts} surrogate models"
    yield [
        f"The transfer attack saw only {sources}, whose margin it lowered by shrinking gradient "
        "steps with momentum",
        Cite("dong2018boosting"),
        ". Only its last point was shown to the model under test. The backward passes counted are "
        "the surrogates', and each took a forward pass of a surrogate too.",
    ]
    moved = [moves_pictures(run.threat, run.objective, run.spec.shape) for run in transferred]
    if any(moved):
        yield [
            f"Each step saw the image zoomed and shifted at random{scope(moved)}",
            Cite("xie2019improving"),
            ".",
        ]


def threats_and_goals(runs: Sequence[Store]) -> str:
    """A goal or task that all the runs share is named once."""
    goals = {str(run.objective) for run in runs}
    if len(goals) > 1:
        return listed(run.title for run in runs)
    threats = listed(run.threat for run in runs)
    goal = goals.pop()
    return f"{threats}, {goal}" if goal else threats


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
    yield from scoped([list(task_sentences(run)) for run in runs])
    yield from scoped([list(limits_of(run)) for run in runs])
    yield from cascades(runs)
    yield from races(runs)
    yield from transfers(runs)


def limits_of(run: Store) -> Iterator[str]:
    region = run.threat.region
    if region is None:
        return
    radii = region.radii
    if radii is not None:
        free = radii[radii > 0]
        if len(free) < radii.numel():
            yield f"A mask let only {len(free) / radii.numel():.1%} of an image's elements change"
        if len(free) and free.min() < free.max():
            yield f"Each element had its own radius, from {free.min():.4g} to {free.max():.4g}"
    if region.low is not None:
        yield "Each element was kept within its own range"
    if region.levels:
        yield f"Examples were kept to {region.levels} evenly spaced levels"


def saw_labels_only(run: Store) -> bool:
    return any(Note.LABELS_ONLY in record.notes for record in run.records.values())


def fallbacks_beside_gradients(run: Store) -> int:
    return fallbacks(run) if had_gradients(run) and uses(run, "Race", "Closest") else 0


def ended_with_queries(run: Store) -> bool:
    if run.is_random or run.is_graded or not uses(run, "Race"):
        return False
    is_partly_hidden = any(facts.visible_share < 1 for facts in run.facts)
    return bool(run.latest.bridges or run.spec.surrogate or is_partly_hidden)


def queries(runs: Sequence[Store]) -> Iterator[Words]:
    """Those that an attack turns to by itself."""
    labels_only = [saw_labels_only(run) for run in runs]
    if any(labels_only):
        yield [
            f"Where the scores never moved{scope(labels_only)}, the last resort was a search "
            "after RayS",
            Cite("chen2020rays"),
            ".",
        ]
    blind = [not had_gradients(run) and fallbacks(run) == 0 for run in runs]
    if any(blind):
        yield [f"The model gave no gradient{scope(blind)}, so only random points were tried."]
    queried = [not had_gradients(run) and fallbacks(run) > 0 for run in runs]
    if any(queried):
        yield [
            f"The model gave no gradient{scope(queried)}, so the search rested on Square Attack",
            SQUARE,
            ", which needs none and is weaker.",
        ]
    counts = [fallbacks_beside_gradients(run) for run in runs]
    if any(counts):
        has_curve = any(run.is_curve for run in runs)
        budget = "" if has_curve else f" with up to {Square.queries:,} queries"
        yield [
            f"On {span(count for count in counts if count)} of the images{scope(counts)} the "
            "gradients were missing or misleading, so Square Attack",
            SQUARE,
            f"{budget} was the fallback there.",
        ]
    ended = [ended_with_queries(run) for run in runs]
    if any(ended):
        yield [
            f"As the gradient was not wholly the model's own{scope(ended)}, any image that it "
            "left unbroken then got queries in the manner of Square Attack",
            SQUARE,
            ", from the best point found and while they gained.",
        ]


def tunings(runs: Sequence[Store]) -> Iterator[Words]:
    """Any worker's, in any invocation."""
    softened = [any(facts.soft_slopes for facts in run.facts) for run in runs]
    if any(softened):
        yield [
            "Some steps softened the slopes of piecewise-linear activations in the backward "
            f"pass{scope(softened)}."
        ]
    used = [{facts.tuning for facts in run.facts} - {"off"} for run in runs]
    if any(used):
        names = sorted(set(chain.from_iterable(used)))
        reduced = [name for word, name in PRECISIONS.items() if word in "+".join(names)]
        yield [
            f"The search used a faster copy of the model{scope(used)} (tuning {listed(names)})",
            f", in reduced precision ({listed(reduced)})." if reduced else ".",
        ]
    tf32 = [any(facts.tf32 for facts in run.facts) for run in runs]
    if any(tf32):
        yield [f"The search allowed TF32 arithmetic{scope(tf32)}."]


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
    proxies = max(map(proxies_of, runs), key=len)
    if proxies:
        uses_proxies = [proxies_of(run) for run in runs]
        yield [
            f"The attack was adapted to the defence{scope(uses_proxies)}",
            Cite("athalye2018obfuscated"),
            f". It first climbed {'; then '.join(map(str, proxies))}. The unchanged model judged "
            "every step.",
        ]
    surrogates = [run.spec.surrogate and run.latest.access != "none" for run in runs]
    if any(surrogates):
        yield [f"Gradients came from a surrogate model{scope(surrogates)}."]
    yield from queries([r for r in runs if r.latest.access == "gradients"])
    yield from tunings(runs)


def judging(runs: Sequence[Store]) -> Iterator[Words]:
    averaged = [bool(run.records[0].hits) for run in runs]
    if any(averaged) and all(run.spec.is_transfer for run in runs):
        yield [f"The model is random{scope(averaged)}, so accuracies are means over fresh draws."]
    elif any(averaged):
        yield [
            f"The model is random{scope(averaged)}, so the attack averaged over its noise",
            Cite("athalye2018obfuscated"),
            ", and accuracies are means over fresh draws.",
        ]
    budgets = [str(run.spec.budget()) for run in runs]
    if any(budgets):
        yield [f"We took {listed(filter(None, budgets))}{scope(budgets)}."]
    graded = [run.is_graded for run in runs]
    if any(graded):
        yield [
            f"Each image kept its worst point within the threat model{scope(graded)}, and the "
            "figures are those of the unmodified model at these points, at its own precision."
        ]
    counted = [not (a or g) for a, g in zip(averaged, graded, strict=True)]
    if any(counted):
        yield [
            f"{'An' if all(counted) else 'Otherwise an'} image counts as broken only if an example "
            "within the threat model fools the unmodified model at its own precision."
        ]


def cost(runs: Sequence[Store]) -> Words:
    forwards = []
    backwards = []
    for run in runs:
        passes = run.overhead
        for record in run.records.values():
            passes.add(record.forwards, record.backwards)
        forwards.append(passes.forwards / len(run.records))
        backwards.append(passes.backwards / len(run.records))
    seeds = sorted({run.spec.seed for run in runs})
    return [
        f"With the {'seeds' if len(seeds) > 1 else 'seed'} {listed(seeds)}, a run took "
        f"{span(forwards)} forward and {span(backwards)} backward passes per image."
    ]


def doubtful_survivors(run: Store) -> int:
    masking = {*MASKING, Note.IN_DOUBT}
    return sum(1 for record in run.records.values() if record.robust and record.notes & masking)


def audited(runs: Sequence[Store]) -> Iterator[Words]:
    stored = [run.audit if run.audit and audit_text.has_run(run.audit) else None for run in runs]
    audits = [audit for audit in stored if audit]
    if not audits:
        return
    opening = f"We audited the figure{scope(stored)}, on random samples of the survivors"
    if any(audit.bound for audit in audits):
        yield [
            f"{opening} and with robfast's implementation of AutoAttack",
            Cite("croce2020reliable"),
            ".",
        ]
    else:
        yield [f"{opening}."]
    yield [audit_text.joint_bound_text(audits)]
    checks = [row for audit in audits for row in audit.rows[1:] if row.sampled]
    failed = [row.name for row in checks if row.verdict == "failed"]
    if checks:
        yield [
            "The sanity checks",
            Cite("athalye2018obfuscated"),
            f" were: {listed(row.name for row in checks)}. ",
            f"These failed: {listed(failed)}." if failed else "All passed.",
        ]
    found = [run.records[index] for run in runs if run.audit for index in run.audit.found]
    if found:
        left_out = sum(record.robust for record in found)
        counted = (
            f"{left_out:,} of them still count as robust" if left_out else "they count as broken"
        )
        yield [f"The audit found examples of {len(found):,} survivors, and {counted}."]


def evidence(runs: Sequence[Store]) -> Iterator[Words]:
    audits = [audit_of(list(run.records.values())) for run in runs]
    loosest = max(audits, key=attrgetter("bound"))
    if loosest.audited and loosest.bound <= TELLING_BOUND:
        yield [
            f"As a self-check{' of one run' if len(runs) > 1 else ''}, a stronger search on "
            f"{loosest.audited} of the survivors, chosen at random with a preference for the "
            f"closest, broke {loosest.fell or 'none'}; with 95% confidence it would break at most "
            f"{loosest.bound:.1%} of those that remain",
            Cite("clopper1934use"),
            ".",
        ]
    yield from audited(runs)
    most = max(doubtful_survivors(run) for run in runs)
    if most:
        yield [f"Gradients were unreliable on up to {most} of the images that a run left robust."]
    if any(run.spec.is_transfer for run in runs):
        yield ["A transfer attack's figures hold for these surrogates only."]
    if any(run.is_graded for run in runs):
        yield ["A stronger attack may find worse points, so the figures are no certificate."]
    else:
        yield ["Robust accuracy is an upper bound, not a certificate."]


def methods_of(runs: Sequence[Store], more: Iterable[str | Words] = ()) -> Paragraph:
    """`more` sentences go last. Give `WILSON` only where those intervals are shown."""
    sentences: list[Words] = [*what_was_run(runs), *adaptations(runs), *judging(runs)]
    sentences += [cost(runs), *evidence(runs)]
    sentences += [[sentence] if isinstance(sentence, str) else sentence for sentence in more]
    return Paragraph([word for sentence in sentences for word in [" ", *sentence]][1:])
