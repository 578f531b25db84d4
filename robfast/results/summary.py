"""What a job found, in one form for every kind of job. Reports render this, and know no kinds."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from robfast.core.quantities import ACCURACY, Quantity
from robfast.results.audit_text import audit_fields
from robfast.results.expected import Estimate
from robfast.results.statistics import wilson
from robfast.store.audits import StoredAudit


class Interval(NamedTuple):
    """With 95% confidence."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.1%} to {self.high:.1%}"


@dataclass(frozen=True)
class Figure:
    """One measured number."""

    quantity: Quantity
    value: float
    interval: Interval | None = None  # for the choice of images
    evidence: str = ""  # what a terminal prints after the value

    @property
    def number(self) -> float:
        """As a table has it."""
        return self.quantity.in_table_units(self.value)

    @property
    def text(self) -> str:
        return self.quantity.text(self.value)

    @property
    def cell(self) -> str:
        number = self.quantity.cell(self.number)
        if self.interval is None:
            return number
        low, high = map(self.quantity.in_table_units, self.interval)
        return f"{number} [{low:.1f}, {high:.1f}]"

    def fields(self, name: str) -> dict[str, float | None]:
        """For CSV and JSON, in table units."""
        low, high = self.interval or (None, None)
        values = {name: self.value, f"{name}_low": low, f"{name}_high": high}
        quantity = self.quantity
        return {
            key: None if value is None else quantity.rounded(quantity.in_table_units(value))
            for key, value in values.items()
        }

    def __str__(self) -> str:
        return f"{self.text}  {self.evidence}".rstrip()


def counted_accuracy(count: int, total: int) -> Figure:
    interval = Interval(*wilson(count, total))
    evidence = f"({count} of {total})  95% interval {interval}"
    return Figure(ACCURACY, count / total, interval, evidence)


def drawn_interval(estimate: Estimate, total: int) -> Interval:
    """Of a random model's accuracy. It covers the draws as well as the choice of images."""
    accuracy = estimate.accuracy
    low, high = wilson(accuracy * total, total)
    return Interval(
        low=max(accuracy - math.hypot(accuracy - low, accuracy - estimate.low), 0),
        high=min(accuracy + math.hypot(high - accuracy, estimate.high - accuracy), 1),
    )


def drawn_accuracy(estimate: Estimate, total: int) -> Figure:
    interval = drawn_interval(estimate, total)
    evidence = f"(on fresh draws)  95% interval {interval}, for images and draws"
    return Figure(ACCURACY, estimate.accuracy, interval, evidence)


class Pair(NamedTuple):
    clean: Figure
    attacked: Figure

    def __str__(self) -> str:
        return f"{self.clean.text} clean, {self.attacked.text} attacked"


class Conditions(NamedTuple):
    """What was asked of a model. On the same images, figures compare only if these are equal."""

    threat: str  # or the corrupted data set, in words
    goal: str = ""  # in words; empty for any wrong class
    norm: str = ""
    eps: float = 0
    threat_details: str = ""  # what the words leave out, such as a mask
    goal_details: str = ""
    surrogates: str = ""  # of a transfer attack, by their digests

    @property
    def title(self) -> str:
        access = "transferred from surrogates" if self.surrogates else ""
        return ", ".join(part for part in (self.threat, self.goal, access) if part)


class Cost(NamedTuple):
    forwards_per_image: float
    backwards_per_image: float
    seconds: float | None  # None if it was not stored


@dataclass(frozen=True)
class Summary:
    n: int
    conditions: Conditions
    columns: dict[str, Figure]
    """A table's figures, by heading."""
    ranked_by: str
    """The heading of the headline."""
    verdict: str
    """The headline in a few words, such as "41.20% robust"."""
    caption: str
    """What the columns are, as the start of a table's caption."""
    legend: str
    """A sentence that explains the columns."""
    cost: Cost
    warnings: list[str]
    labels: dict[str, Any] = field(default_factory=dict)
    """What a row of CSV or JSON needs beside the figures, such as the radius."""
    subtitle: str = ""
    """What a table's title must add, where the headings do not say what is measured."""
    lower_is_better: bool = False
    accuracy: Pair | None = None
    """The shares of samples that are right and robust, if a sample can be either."""
    metrics: dict[str, Pair] = field(default_factory=dict)
    """Any others, by title."""
    survivors: Tensor | None = None
    """Whether each sample is robust, if the headline is the share of those."""
    premises: dict[str, str] = field(default_factory=dict)
    """What a reader must know before the figures, by subject."""
    remarks: dict[str, str] = field(default_factory=dict)
    """What else was found, by subject."""
    audit: StoredAudit | None = None

    @property
    def headline(self) -> Figure:
        return self.columns[self.ranked_by]

    @property
    def merit(self) -> float:
        """Higher is better."""
        return -self.headline.number if self.lower_is_better else self.headline.number

    def fields(self) -> dict[str, Any]:
        """A row of CSV or JSON."""
        row: dict[str, Any] = {"n": self.n, **self.labels}
        for heading, figure in self.columns.items():
            row |= figure.fields(heading.lower())
        for name, value in self.cost._asdict().items():
            row[name] = None if value is None else round(value, 2)
        return row | audit_fields(self.audit)
