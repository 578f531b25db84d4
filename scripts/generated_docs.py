"""The manual's lists of options and of the race's settings. MkDocs calls this as a hook."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from robfast.attacks.race import efforts
from robfast.attacks.race.annealing import SCALINGS, Annealing
from robfast.attacks.race.efforts import BY_NORM, EFFORTS, WITHOUT_SOFT_SLOPES, Round
from robfast.cli import LazyCommands


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([str(cell).replace("|", "\\|").replace("\n", " ") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def command_options() -> Iterator[str]:
    """Each option once, with the commands that take it."""
    commands: dict[tuple[str, str], list[str]] = {}
    for name, command in LazyCommands().items():
        for option in command.params:
            if option.opts[0].startswith("-") and option.help:
                commands.setdefault((option.opts[0], option.help), []).append(name)
    rows = [(f"`{flag}`", text, ", ".join(names)) for (flag, text), names in commands.items()]
    yield table(["option", "meaning", "commands"], sorted(rows))


def named_runs() -> dict[Annealing, str]:
    names: dict[Annealing, str] = {}
    for name, value in vars(efforts).items():
        runs = [value] if isinstance(value, Annealing) else value
        if isinstance(runs, list | tuple) and all(isinstance(run, Annealing) for run in runs):
            word = name.lower().replace("_", " ")
            for number, run in enumerate(runs, 1):
                names.setdefault(run, f"{word} {number}" if len(runs) > 1 else word)
    return names


def runs_text(runs: Sequence[Annealing]) -> str:
    names = named_runs()
    counts = Counter(names[run] for run in runs)
    return ", ".join(name if count == 1 else f"{name} × {count}" for name, count in counts.items())


def round_text(round: Round) -> str:
    text = f"{round.gap:g} + {round.slack:g} r; {round.candidates}; {runs_text(round.runs)}"
    if round.rough_runs:
        text += f" (from r = {efforts.ROUGH:g}: {runs_text(round.rough_runs)})"
    return text if round.repeats == 1 else f"{text}; up to {round.repeats} times"


def race_settings() -> Iterator[str]:
    yield (
        "Here r is the roughness. A class's distance is its clean margin in units of what the "
        "nearest class's steps gained. A round's cell has the limit on the gap, the most classes "
        "that are kept, and the runs that each gets. At its nth repeat, the limit a + c r becomes "
        "a / n² + c r / n."
    )
    every = list(EFFORTS.values())
    rows: list[list[object]] = [
        ["nearest classes considered", *(effort.targets for effort in every)],
        ["distance for an opening run", *(f"{effort.reach:g} + r" for effort in every)],
        ["distance for one true step", *(f"{effort.sweep:g}" for effort in every)],
    ]
    for index in range(max(len(effort.rounds) for effort in every)):
        rounds = (effort.rounds[index : index + 1] for effort in every)
        rows.append([f"round {index + 1}", *("".join(map(round_text, one)) for one in rounds)])
    rows.append(["close survivors self-checked", *(f"{effort.audited:.1%}" for effort in every)])
    rows.append(["the self-check's last round", *(round_text(effort.audit) for effort in every)])
    yield table(["", *(f"`{name}`" for name in EFFORTS)], rows)

    yield "These are the values at a run's first step, in L∞. Sizes and noise are in units of ε."
    fields = "steps", "finish", "size", "soft", "noise", "relaxation", "momentum"
    yield table(
        ["run", *fields, "start"],
        (
            [name, *(f"{getattr(run, field):g}" for field in fields), run.start.name.lower()]
            for run, name in named_runs().items()
        ),
    )

    by_norm = [(norm, "", settings) for norm, settings in BY_NORM.items()]
    for norm, settings in WITHOUT_SOFT_SLOPES.items():
        by_norm.append((norm, ", without soft slopes", settings))
    yield table(
        ["norm", "opening steps", "size, soft, noise ×", "each round's a ×", "runs added to each"],
        (
            [
                norm + remark,
                settings.opening.steps,
                ", ".join(f"{factor:g}" for factor in SCALINGS[norm][:3]),
                ", ".join(f"{factor:g}" for factor in settings.leeway),
                "; ".join(runs_text(runs) or "none" for runs in settings.more_runs),
            ]
            for norm, remark, settings in by_norm
        ),
    )


GENERATED = {"<!-- options -->": command_options, "<!-- race settings -->": race_settings}


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, paragraphs in GENERATED.items():
        if marker in markdown:
            markdown = markdown.replace(marker, "\n\n".join(paragraphs()))
    return markdown
