"""Results on a terminal."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Column
from rich.text import Text

from robfast.catalog.entry import Entry
from robfast.core.text import printable
from robfast.reports.terminal import print_table
from robfast.results.proxies import ProxyUse
from robfast.results.result import Result
from robfast.results.summary import Pair, Summary, counted_accuracy

BUNDLED = "bundled Fashion-MNIST ResNet"
LISTED_CLASSES = 21  # as Pascal VOC has


def share(count: int, total: int) -> str:
    return str(counted_accuracy(count, total))


def print_rows(rows: Mapping[str, str]) -> None:
    columns = Column(no_wrap=True), Column(overflow="fold")
    lines = []
    for name, value in rows.items():
        style = "bold" if name.startswith("robust a") else ""
        lines.append((Text(name, style), Text(printable(value), style)))
    print_table(columns, lines, show_header=False, padding=(0, 2), collapse_padding=True)


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps({"version": 1, **fields}, indent=2))


def metric_rows(metrics: Mapping[str, Pair]) -> dict[str, str]:
    return {title: str(pair) for title, pair in metrics.items()}


def summary_rows(summary: Summary) -> dict[str, str]:
    rows = summary.premises | metric_rows(summary.metrics)
    if summary.accuracy is None:
        return {"images": str(summary.n)} | rows
    rows["clean accuracy"] = str(summary.accuracy.clean)
    rows["robust accuracy"] = str(summary.accuracy.attacked)
    return rows | summary.remarks


def cost_rows(figures: Mapping[str, Any], verbose: bool) -> dict[str, str]:
    """`figures` is what `summary()` gives, of a result or a curve."""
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
    if figures["bridges"]:
        rows["bridged"] = ", ".join(figures["bridges"])
    for number, proxy in enumerate(figures["proxies"], 1):
        rows[f"proxy {number}"] = str(ProxyUse(**proxy))
    return rows


def class_rows(result: Result, verbose: bool) -> dict[str, str]:
    """A segmentation's IoU by class, unless that would fill the screen."""
    if "iou" not in result.metrics:
        return {}
    clean, attacked = result.metrics["iou"]
    numbers = sorted({*clean, *attacked})
    if len(numbers) > LISTED_CLASSES and not verbose:
        return {"IoU by class": "give --verbose or --json"}
    rows = {}
    for number, name in result._class_names.items():
        if number in numbers:
            before = f"{clean[number]:7.2%}" if number in clean else " absent"
            after = f"{attacked[number]:7.2%}" if number in attacked else " absent"
            shown_name = "" if name == f"class {number}" else name
            rows[f"IoU {number:>2}"] = f"{before} clean, {after} attacked  {shown_name}".rstrip()
    return rows


def result_rows(result: Result, verbose: bool) -> dict[str, str]:
    return (
        summary_rows(result._summary)
        | class_rows(result, verbose)
        | cost_rows(result.summary(), verbose)
    )


def published_rows(entry: Entry) -> dict[str, str]:
    named = zip(("clean", "AutoAttack", "best known"), entry.published, strict=True)
    parts = [", ".join(f"{figure:.2f}% {name}" for name, figure in named if figure is not None)]
    if entry.model.member and entry.published.autoattack is None:
        parts.append("not compared at other weights, samples or threat")
    text = "; ".join(filter(None, parts))
    return {"published": text} if text else {}


def radius_rows(results: Sequence[Result]) -> dict[str, str]:
    """Of one model at several radii."""
    by_radius = {result._threat.radius: result._summary for result in results}
    first = results[0]._summary
    rows = dict(first.premises)
    title = first.headline.quantity.title
    if title in first.metrics:
        rows[f"clean {title}"] = first.metrics[title].clean.text
        for radius, summary in by_radius.items():
            rows[f"{title} at {radius}"] = summary.headline.text
    for radius, summary in by_radius.items():
        if summary.accuracy:
            rows.setdefault("clean accuracy", str(summary.accuracy.clean))
            rows[f"robust at {radius}"] = str(summary.accuracy.attacked)
    return rows
