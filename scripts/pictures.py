"""Draws the manual's pictures from the bundled model: `python -m scripts.pictures`."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import robfast
from robfast import bundled
from robfast.attacks.run import Sample, Search

NAMES = [
    "top",
    "trousers",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]
Paths = dict[int, list[tuple[int, float]]]  # for each wrong class: steps so far, and margin left


@dataclass(frozen=True, kw_only=True)
class Watched(robfast.Race):
    paths: dict[int, Paths] = field(default_factory=dict, repr=False, compare=False)

    def search(self, sample: Sample) -> Search:
        paths: Paths = self.paths.setdefault(sample.id, defaultdict(list))
        runs = next(search := super().search(sample))
        with suppress(StopIteration):
            while True:
                outcomes = yield runs
                for run, outcome in zip(runs, outcomes, strict=True):
                    clean = sample.scores[sample.label] - sample.scores[run.target]
                    paths[run.target] = path = paths[run.target] or [(0, clean)]
                    steps, margin = path[-1]
                    path.append((steps + len(run.plan.steps), min(margin, -outcome.loss)))
                runs = search.send(outcomes)


def draw_paths(ax: Axes, paths: Paths, label: int) -> None:
    for target, path in paths.items():
        ax.plot(*zip(*path, strict=True), "o-", ms=4, label=NAMES[target])
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xscale("symlog", linthresh=1)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(
        xlabel="steps given to the class", ylabel="margin left (0 breaks the image)", xlim=(0, None)
    )
    ax.set_title(f"Only close classes go on (true class: {NAMES[label]})")
    ax.legend(frameon=False, ncols=2, fontsize=9)


def main() -> None:
    model, (images, labels), race = bundled.model(), bundled.data(), Watched()
    result = robfast.evaluate(model, images, labels, bundled.EPS, race)
    result.plot(NAMES).savefig("docs/overview.png", dpi=90)

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)

    def stages(index: int) -> tuple[int, int]:
        lengths = [path[-1][0] for path in race.paths[index].values()]
        return len({min(length, 200) for length in lengths}), len(lengths)

    shown = max((i for i in race.paths if not race.dwells_on(0, i)), key=stages)
    draw_paths(left, race.paths[shown], int(labels[shown]))
    passes = (result.forwards + result.backwards)[1:].sort().values
    middle.fill_between(np.linspace(0, 100, len(passes)), 1, passes, step="mid")
    middle.set(yscale="log", xlabel="images, %, cheapest first", ylabel="passes", xlim=(0, 100))
    middle.yaxis.set_major_formatter("{x:,g}")
    middle.set(title="Few images need many passes", ylim=(1, None))
    z = np.linspace(-3, 3, 601)
    right.plot(z, z > 0, "black", label="true, at a run's end")
    for width, when in ((0.25, "midway"), (0.7, "at its start")):
        right.plot(z, 1 / (1 + np.exp(-z / width)), label=f"soft, {when}")
    right.set(xlabel="a ReLU's input ÷ how far noise moves it", ylabel="slope")
    right.set_title("Soft gradients see units that are off")
    right.legend(frameon=False, fontsize=9, loc="lower right")
    figure.savefig("docs/race.png", dpi=90)


if __name__ == "__main__":
    main()
