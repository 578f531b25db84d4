"""The tables and the plot of benchmarks/strength.py."""

import json
from statistics import geometric_mean, mean

import matplotlib.pyplot as plt

from benchmarks import held_out, linear, rugged
from benchmarks.peers import AUTHORS, CASES, RESNETS, SOLVED
from benchmarks.tables import markdown

PEER = ", authors' code"
EFFORTS = ("fast", "standard", "thorough")


def robust(rows):
    return mean(row["robust"] for row in rows)


def passes(rows):
    return mean(row["forwards"] + row["backwards"] for row in rows)


def left(rows):
    """The mean over seeds. A * marks a warning."""
    return f"{round(robust(rows), 1):g}" + "*" * any(row.get("warnings") for row in rows)


def cost(rows):
    return f"{passes(rows):,.0f}" if "forwards" in rows[0] else ""


def add_peers(results, testbed):
    recorded = json.loads((testbed / "peers.json").read_text())
    for i, case in enumerate(CASES):
        for attack, row in recorded[case].items():
            results[case][attack + PEER] = [row | {"robust": count} for count in row["robust"]]
        for attack, rows in AUTHORS.items():
            fields = ("robust", "forwards", "backwards")
            results[case][attack + PEER] = [dict(zip(fields, rows[i], strict=True))]
    figures = json.loads((testbed / "figures.json").read_text())
    for case, count in figures["published"].items():
        results[case]["autoattack, as published"] = [{"robust": count}]
    for case, rows in figures["resnets"].items():
        results[case].update({attack + PEER: [row] for attack, row in rows.items()})


def table(results, cases):
    if not (cases := [case for case in cases if case in results]):
        return ""
    attacks = dict.fromkeys(attack for case in cases for attack in results[case])
    firsts = {case: results[case]["standard"][0] for case in cases}
    known = [name for name in ("clean", "exact") if name in firsts[cases[0]]]
    rows = {name: {case: firsts[case][name] for case in cases} for name in known}

    def of(cell):
        return {a: {c: cell(results[c][a]) for c in cases if a in results[c]} for a in attacks}

    counts, costs = markdown(rows | of(left)), markdown(of(cost))
    return f"Images left robust:\n\n{counts}\n\nPasses per image:\n\n{costs}"


def against_peers(results):
    def column(attack, figure):
        return [figure(results[case][attack]) for case in CASES]

    better = list(map(min, column("autoattack" + PEER, robust), column("cr" + PEER, robust)))
    rows = {}
    for effort in EFFORTS:
        excess = [
            ours - theirs for ours, theirs in zip(column(effort, robust), better, strict=True)
        ]
        spent = geometric_mean(column(effort, passes))
        rows[effort] = {
            "above the better peer, in total": float(sum(excess)),
            "on the worst case": float(max(excess)),
            "passes": spent,
            "AutoAttack's over ours": geometric_mean(column("autoattack" + PEER, passes)) / spent,
            "CR's over ours": geometric_mean(column("cr" + PEER, passes)) / spent,
        }
    return markdown(rows)


def plot(results, path):
    cases = [case for case in (*CASES, *rugged.RECIPES) if case in results]
    rows = len(cases) // 3 + 1  # with room for the legend
    figure, axes = plt.subplots(rows, 3, figsize=(10, 3 * rows), layout="constrained")
    others = ("cr", "acg", "apgd-ce", "apgd-t", "pgd", "square", "autoattack")
    legend = {}
    for ax, case in zip(axes.flat, cases, strict=False):
        runs = results[case]
        race = [runs[effort] for effort in EFFORTS]
        points = list(map(passes, race)), list(map(robust, race))
        (legend["race: fast, standard, thorough"],) = ax.plot(*points, "ko-")
        for i, attack in enumerate(others):
            for name, marker in ((attack, "o"), (attack + PEER, "x")):
                if name in runs:
                    point = passes(runs[name]), robust(runs[name])
                    (legend[name],) = ax.plot(*point, marker, color=f"C{i}")
        ax.set(title=case, xscale="log", xlim=(3, 1e4))
        ax.yaxis.set_major_locator(plt.MaxNLocator(5, integer=True, min_n_ticks=1))
    for ax in axes.flat[len(cases) :]:
        ax.axis("off")
    axes.flat[-1].legend(legend.values(), legend, loc="center", frameon=False)
    figure.supxlabel("forward + backward passes per image")
    figure.supylabel("images left robust (lower is stronger)")
    figure.savefig(path, dpi=80)


def write(results, squashed, testbed, out):
    tables = [table(results, list(cases)) for cases in (linear.CLASSES, held_out.NAMES)]
    if testbed:
        add_peers(results, testbed)
        groups = [SOLVED, "mnist-trades", *RESNETS, "mnist-cnn-hard"], CASES, list(rugged.RECIPES)
        tables += [*(table(results, cases) for cases in groups), against_peers(results)]
        plot(results, out / "strength.png")
    if squashed:
        tables.append(
            markdown(
                {
                    head: {"left robust": left(rows), "passes": cost(rows)}
                    for head, rows in squashed.items()
                }
            )
        )
    (out / "strength.md").write_text("\n\n".join(tables) + "\n")
    print(*tables, sep="\n\n")
