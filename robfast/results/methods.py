"""A paper's methods paragraph, from what one or several runs recorded."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from robfast.core.record import Note
from robfast.results.findings import MASKING, audit_of
from robfast.results.references import REFERENCES
from robfast.results.store import Store

ATTACKS = {
    "ACG": ("Auto Conjugate Gradient", "yamamura2022diversified"),
    "APGD": ("APGD", "croce2020reliable"),
    "CR": ("Constraint Relaxation", "pan2025efficient"),
    "FAB": ("targeted FAB", "croce2020minimally"),
    "FGSM": ("FGSM", "goodfellow2015explaining"),
    "PGD": ("PGD", "madry2018towards"),
    "Square": ("Square Attack", "andriushchenko2020square"),
    "UntargetedFAB": ("FAB", "croce2020minimally"),
}


class Cite(NamedTuple):
    key: str


Words = list[str | Cite]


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


def cascade_of(identity: dict[str, Any]) -> list[str]:
    """With the attacks of any earlier result. One search that went through several radii is one."""
    if not (earlier := identity.get("survivors_of")):
        return list(identity["attacks"])
    is_one = earlier["attacks"] == identity["attacks"] and earlier["eps"] != identity["eps"]
    return cascade_of(earlier) + ([] if is_one else identity["attacks"])


def attack_words(attack: str, norms: set[str]) -> Words:
    name, _, settings = attack.removesuffix(")").partition("(")
    if name == "Race" and (effort := re.fullmatch(r"effort='(\w+)'", settings)):
        return [f"its race attack at {effort[1]} effort"]
    if name not in ATTACKS:
        return [attack]
    title, key = ATTACKS[name]
    sparse: Words = [" and its L1 form", Cite("croce2021mind")]
    is_sparse = name == "APGD" and "L1" in norms
    return [title, Cite(key), *sparse * is_sparse, f" with {settings.replace(chr(39), '')}"]


def what_was_run(runs: Sequence[Store]) -> Iterator[Words]:
    versions = listed(facts["robfast"] for run in runs for facts in run.facts)
    ranges = {run.threat.bounds for run in runs}
    yield [
        f"We measured robust accuracy with robfast {versions} on "
        f"{span(len(run.records) for run in runs)} test images with pixels in "
        f"{listed(sorted(ranges))}, under "
        f"{listed(run.title for run in runs)}."
    ]
    cascades = dict.fromkeys(tuple(cascade_of(run.identity)) for run in runs)
    for number, attacks in enumerate(cascades):
        words: Words = ["For other models we ran " if number else "We ran "]
        for place, attack in enumerate(attacks):
            words += ["; then, on the images left, "] * bool(place)
            words += attack_words(attack, {run.threat.norm for run in runs})
        yield [*words, "."]
    if any(attack.startswith("Race(") for attacks in cascades for attack in attacks):
        yield [
            *("The race runs projected gradient ascent", Cite("madry2018towards")),
            *(" on the margin of each nearby wrong class", Cite("gowal2019alternative")),
            *(", and gives longer runs, some in a relaxed ball", Cite("pan2025efficient")),
            ", to the classes that are closest to success.",
        ]


def adaptations(runs: Sequence[Store]) -> Iterator[Words]:
    def scope(found: Sequence[object]) -> str:
        return "" if all(found) else f" in {sum(map(bool, found))} of the {len(runs)} runs"

    if any(found := [run.fact("bridges") for run in runs]):
        yield [
            f"Operations without a useful gradient were approximated backward{scope(found)}",
            *(Cite("athalye2018obfuscated"), "."),
        ]
    if any(found := [run.identity.get("surrogate") for run in runs]):
        yield [f"Gradients came from a surrogate model{scope(found)}."]
    if any(found := [run.records[0].hits for run in runs]):
        yield [
            f"The model is random{scope(found)}, so the attack averaged over its noise",
            *(Cite("athalye2018obfuscated"), ", and accuracies are means over fresh draws."),
        ]
    if not all(found):
        which = "Otherwise an" if any(found) else "An"
        yield [
            f"{which} image counts as broken only if an example within the threat model fools the "
            "unmodified model at its own precision."
        ]


def evidence(runs: Sequence[Store]) -> Iterator[Words]:
    def passes(run: Store, kind: str) -> float:
        total: int = sum(getattr(part, kind) for part in [run.overhead, *run.records.values()])
        return total / len(run.records)

    forwards, backwards = (span(passes(run, k) for run in runs) for k in ("forwards", "backwards"))
    seeds = sorted({run.identity["seed"] for run in runs})
    yield [
        f"With the seed{'s' * (len(seeds) > 1)} {listed(seeds)}, a run took {forwards} forward and "
        f"{backwards} backward passes per image."
    ]
    audit = audit_of([record for run in runs for record in run.records.values()])
    if audit.audited:
        words: Words = [
            f"As an audit, a stronger search on {audit.audited} randomly chosen survivors"
            f"{' of all runs' * (len(runs) > 1)} broke {audit.fell or 'none'}"
        ]
        if len(runs) == 1:  # several runs may audit the same image, so their sum has no bound
            words += [
                f"; with 95% confidence it would break at most {audit.bound:.1%} of all survivors",
                Cite("clopper1934use"),
            ]
        yield [*words, "."]
    masking = {*MASKING, Note.IN_DOUBT}
    doubts = (sum(r.robust and bool(r.notes & masking) for r in s.records.values()) for s in runs)
    if most := max(doubts):
        yield [f"Gradients were unreliable on up to {most} of the images that a run left robust."]
    yield [
        *("Intervals are 95% Wilson intervals", Cite("wilson1927probable")),
        " for the choice of test images. Robust accuracy is an upper bound, not a certificate.",
    ]


def methods_of(runs: Sequence[Store], more: Iterable[str] = ()) -> Paragraph:
    """`more` sentences go last."""
    sentences: list[Words] = [*what_was_run(runs), *adaptations(runs), *evidence(runs)]
    sentences += [[sentence] for sentence in more]
    return Paragraph([word for sentence in sentences for word in [" ", *sentence]][1:])
