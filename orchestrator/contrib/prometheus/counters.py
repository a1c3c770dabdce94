"""The metrics that count what one worker, or one calling process, has done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from orchestrator.contrib.prometheus import relay
from orchestrator.contrib.prometheus.relay import Sample
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.observers import Observer, step_name
from orchestrator_stores.enums import ENDED
from orchestrator_stores.records import RunRow, Transition

_COUNTERS = {
    "runs_started": ("Runs started.", ["flow"]),
    "runs_ended": ("Runs ended.", ["flow", "status"]),
    "step_attempts": ("Attempts at a step or one of its hooks.", ["flow", "step", "hook", "outcome"]),
    "recoveries": ("Lost attempts taken over, and messages sent again.", ["flow", "cause"]),
    "publish_failures": ("Messages that the broker did not take.", []),
    "unclassified_errors": ("Errors of the engine's own that it has no rule for.", []),
}
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_CAUSES = ("crashed", "timeout", "resent")
_UNTIMED = ("waiting", "deadline", "skipped")


class Counters(Observer, Collector):
    """Labels hold names from the code, never anything from a run's state, keys or errors."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.instrumented = False
        self._counters = {
            name: Counter(f"orchestrator_{name}", text, labels, registry=None)
            for name, (text, labels) in _COUNTERS.items()
        }
        self._durations = Histogram(
            "orchestrator_step_duration_seconds",
            "From an attempt's claim to its checkpoint.",
            ["flow", "step", "hook"],
            buckets=_BUCKETS,
            registry=None,
        )

    def started(self, run: RunRow) -> None:
        self._count([("runs_started", [run.flow], 1)])

    def committed(self, transition: Transition) -> None:
        self._count(list(_samples(transition)))

    def resent(self, run: RunRow) -> None:
        self._count([("recoveries", [run.flow, "resent"], 1)])

    def publish_failed(self, count: int) -> None:
        self._count([("publish_failures", [], count)])

    def unclassified(self, error: BaseException) -> None:
        self._count([("unclassified_errors", [], 1)])

    def _count(self, samples: Sequence[Sample]) -> None:
        if samples and not relay.send_to_parent(samples):
            self.add(samples)

    def add(self, samples: Sequence[Sample]) -> None:
        for name, labels, amount in samples:
            if counter := self._counters.get(name):
                (counter.labels(*labels) if labels else counter).inc(amount)
            else:
                self._durations.labels(*labels).observe(amount)

    def describe(self) -> list[Metric]:
        return [family for metric in (*self._counters.values(), self._durations) for family in metric.describe()]

    def collect(self) -> list[Metric]:
        # `increase` cannot see the event that gives birth to a series, so those that alerts use begin at zero.
        for flow in list(self._engine.registry.flows):
            self.add([("runs_started", [flow], 0)])
            self.add([("runs_ended", [flow, status.value], 0) for status in ENDED])
            self.add([("recoveries", [flow, cause], 0) for cause in _CAUSES])
        families = [family for metric in (*self._counters.values(), self._durations) for family in metric.collect()]
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return families


def _samples(transition: Transition) -> Iterator[Sample]:
    before, run = transition.before, transition.run
    for entry in transition.history:
        if entry.kind != "attempt":
            continue
        where = [run.flow, step_name(before), entry.hook or ""]
        yield "step_attempts", [*where, entry.outcome], 1
        if run.attempts.crashes > before.attempts.crashes:
            # When it stopped is unknown: its entry ends when the loss was noticed.
            yield "recoveries", [run.flow, entry.outcome], 1
        elif entry.started_at and entry.ended_at and entry.outcome not in _UNTIMED:
            yield "step_duration", where, max((entry.ended_at - entry.started_at).total_seconds(), 0)
    if run.status.ended and not before.status.ended:
        yield "runs_ended", [run.flow, run.status.value], 1
