"""What a section reports: figures with their spread, and targets."""

import operator
import statistics
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, *samples):
        return cls(statistics.median(samples), min(samples), max(samples))

    def __str__(self):
        spread = f" ({number(self.low)} to {number(self.high)})" if self.low != self.high else ""
        return number(self.median) + spread


@dataclass
class Target:
    """`rule` is "at most" or "at least"."""

    name: str
    value: float
    rule: str
    bound: float
    met: bool = field(init=False)

    def __post_init__(self):
        self.met = {"at most": operator.le, "at least": operator.ge}[self.rule](self.value, self.bound)


@dataclass
class Result:
    """`rows` maps what was measured to its figures by name."""

    rows: dict[str, dict[str, Figure]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def add(self, row, measure, *samples):
        """Returns the median."""
        figure = self.rows.setdefault(row, {})[measure] = Figure.of(*samples)
        return figure.median

    def target(self, *details):
        self.targets.append(Target(*details))

    def ratio(self, name, figures, own, other, rule, bound):
        """A target for one contender's figure over another's, if both took part."""
        if own in figures and other in figures:
            self.target(name, figures[own] / figures[other], rule, bound)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percentile(samples, rank):
    return statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]
