"""`robfast compare`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument

from robfast.cli import options, summaries
from robfast.core.errors import InputError
from robfast.results.folder import at_one_radius
from robfast.results.identity import differences
from robfast.results.statistics import mcnemar


def compare(
    a: Annotated[Path, Argument(help="A results folder.")],
    b: Annotated[Path, Argument(help="Another, on the same images.")],
    as_json: options.Json = False,
) -> None:
    """Count the samples robust in one result, both or neither, with McNemar's exact test."""
    first, second = folders = at_one_radius(a), at_one_radius(b)
    if differences(first.identity, second.identity, ["data"]):
        raise InputError(f"{a} and {b} are of different images, so their samples cannot be paired")
    pairs = Counter(tuple(f.records[i].robust for f in folders) for i in range(first.count))
    only_a, only_b, both = pairs[True, False], pairs[False, True], pairs[True, True]
    counts = {"both": both, "only_a": only_a, "only_b": only_b, "neither": pairs[False, False]}
    p = mcnemar(only_a, only_b)
    if as_json:
        print(json.dumps({"version": 1, "n": first.count, **counts, "p": p}, indent=2))
        return
    rows = {
        name: f"{summaries.share(both + only, f.count)} robust at {f.title}: {f.path}"
        for name, only, f in (("A", only_a, first), ("B", only_b, second))
    }
    names = ("robust in both", "only in A", "only in B", "in neither")
    rows |= dict(zip(names, map(str, counts.values()), strict=True))
    summaries.print_rows(rows | {"McNemar's p": f"{p:.3g}"})
