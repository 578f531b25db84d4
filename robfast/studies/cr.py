"""The CR paper's analyses: CR against its own variants, and against AutoAttack."""

from robfast.attacks import cascade
from robfast.attacks.cr import CR
from robfast.studies.figures import Rows, StudyResult, draw_column, panels, table_figure
from robfast.studies.lab import Lab
from robfast.studies.variants import Baseline, RelaxedAPGD

OTHER_SEEDS = 5


def relaxation(lab: Lab) -> StudyResult:
    attacks = {
        "CR, released": CR(),
        "CR, released, not relaxed": CR(relaxation=False),
        "CR, paper": CR(form="paper"),
        "CR, paper, not relaxed": CR(form="paper", relaxation=False),
        "APGD, relaxed": RelaxedAPGD(runs=1),
        "APGD": Baseline(runs=1),
    }
    table = [{"attack": name} | lab.tally(attack).figures() for name, attack in attacks.items()]
    return StudyResult(table, table_figure(table, "accuracy", "passes"))


def overlap(lab: Lab) -> StudyResult:
    cascades = {"AutoAttack": cascade("autoattack"), "CR": cascade("cr")}
    theirs, ours = (lab.tally(*parts).fooled for parts in cascades.values())
    both = theirs & ours & lab.run(CR()).clean.numpy()
    table: Rows = [{"broken_by": "both", "samples": int(both.sum())}]
    for name, alone in (("only CR", ours & ~theirs), ("only AutoAttack", theirs & ~ours)):
        table.append({"broken_by": name, "samples": int(alone.sum())})
        for other, parts in cascades.items():
            wins = lab.other_seeds(parts, alone, OTHER_SEEDS)
            share = 100 * float(wins.mean()) / OTHER_SEEDS if len(wins) else None
            table[-1][f"{other.lower()}_again"] = share
    figure, (first, *others) = panels(3, lines=4)
    draw_column(first, table, "samples", "broken_by")
    first.set(xlabel="correctly classified samples", ylabel="broken by")
    for ax, name in zip(others, cascades, strict=True):
        draw_column(ax, table, f"{name.lower()}_again", "broken_by")
        ax.set(xlabel=f"broken by {name} with {OTHER_SEEDS} other seeds, % of tries", xlim=(0, 118))
        ax.label_outer()
    return StudyResult(table, figure)


def components(lab: Lab) -> StudyResult:
    parts = cascade("autoattack")
    cascades = {"CR": cascade("cr"), "AutoAttack": parts} | {p.name.upper(): [p] for p in parts}
    table = [{"attack": name} | lab.tally(*each).figures() for name, each in cascades.items()]
    return StudyResult(table, table_figure(table, "accuracy", "passes"))
