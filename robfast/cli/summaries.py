"""Results on a terminal."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Column
from rich.text import Text

from robfast.catalog.entry import Entry
from robfast.core.text import printable
from robfast.reports.terminal import print_table
from robfast.results.expected import Estimate
from robfast.results.metrics import SHOWN, Metric, metric_text
from robfast.results.result import Result
from robfast.results.statistics import wilson

BUNDLED = "bundled Fashion-MNIST ResNet"


def share(count: int, total: int) -> str:
    low, high = wilson(count, total)
    return f"{count / total:.2%}  ({count} of {total})  95% interval {low:.1%} to {high:.1%}"


def drawn(found: Estimate) -> str:
    return f"{found.accuracy:.2%}  ({found.low:.1%} to {found.high:.1%}, on fresh draws)"


def accuracies(result: Result) -> list[str]:
    """The clean and the robust accuracy, each with its interval."""
    if result.expected:
        return list(map(drawn, result.expected))
    return [share(int(flags.sum()), len(flags)) for flags in (result.clean, result.robust)]


def print_rows(rows: Mapping[str, str]) -> None:
    columns = Column(no_wrap=True), Column(overflow="fold")
    lines = []
    for name, value in rows.items():
        style = "bold" if name.startswith("robust a") else ""
        lines.append((Text(name, style), Text(printable(value), style)))
    print_table(columns, lines, show_header=False, padding=(0, 2), collapse_padding=True)


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps({"version": 1, **fields}, indent=2))


def metric_rows(metrics: Mapping[str, Metric]) -> dict[str, str]:
    """A plain accuracy is left to the rows that have its interval."""
    return {
        SHOWN[name][0]: f"{metric_text(name, clean)} clean, {metric_text(name, worst)} attacked"
        for name, (clean, worst) in metrics.items()
        if name in SHOWN and name != "accuracy"
    }


def label_rows(result: Result) -> dict[str, str]:
    is_own = result._store.fact("own_labels")
    return {"labels": "the model's own outputs on the clean images"} if is_own else {}


def summary_rows(result: Result, verbose: bool) -> dict[str, str]:
    figures, rows = result.summary(), label_rows(result) | metric_rows(result.metrics)
    if not result._has_verdicts:
        return {"images": str(figures["n"])} | rows | cost_rows(figures, verbose)
    clean, robust = accuracies(result)
    rows |= {"clean accuracy": clean, "robust accuracy": robust}
    if len(result.broken_by) > 1:
        rows["broken by"] = ", ".join(f"{name} {n}" for name, n in result.broken_by.items())
    rows |= cost_rows(figures, verbose)
    if result.audit.is_telling(result.robust_accuracy):
        rows["audit"] = result.audit.verdict(result.robust_accuracy)
    if figures["thin"]:
        rows["barely broken"] = f"{figures['thin']}, by no more than rounding noise"
    return rows


def cost_rows(figures: Mapping[str, Any], verbose: bool) -> dict[str, str]:
    rows = {
        "passes per image": (
            f"{figures['forwards_per_image']:.1f} forward + "
            f"{figures['backwards_per_image']:.1f} backward"
        ),
        "time": f"{figures['seconds']:.1f} s on {figures['device']}",
    }
    if verbose:
        rows["time"] += f" ({figures['backend']} step)"
        rows["tuning"] = f"{figures['tuning']}, batches of {figures['batch_size']}"
    return rows | ({"bridged": ", ".join(figures["bridges"])} if figures["bridges"] else {})


def published_rows(entry: Entry) -> dict[str, str]:
    named = zip(("clean", "AutoAttack", "best known"), entry.published, strict=True)
    figures = ", ".join(f"{figure:.2f}% {name}" for name, figure in named if figure is not None)
    if entry.model.member and entry.published.autoattack is None:
        figures += "; " * bool(figures) + "not compared at other weights, samples or threat"
    return {"published": figures} if figures else {}


def curve_rows(results: Sequence[Result]) -> dict[str, str]:
    rows = label_rows(results[0])
    if results[0]._store.is_graded:
        name, title = results[0]._headline.name, results[0]._headline.title
        rows[f"clean {title}"] = metric_text(name, results[0].metrics[name].clean)
        for r in results:
            rows[f"{title} at {r._threat.radius}"] = metric_text(name, r.metrics[name].attacked)
    if not results[0]._has_verdicts:
        return rows
    rows["clean accuracy"] = accuracies(results[0])[0]
    return rows | {f"robust at {r._threat.radius}": accuracies(r)[1] for r in results}
