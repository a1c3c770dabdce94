"""How many runs of a flow stand where, and which of them need a person."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from orchestrator.authoring.definition import Definition
from orchestrator.client import browsing
from orchestrator.client.browsing import CAUSES, COUNT_WINDOW
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.reports.browsing import RunGroup, flow_counts, run_groups

_RECENT = timedelta(hours=24)
_MOST_TROUBLES = 20


@dataclass
class FlowSummary:
    """One flow's runs. `steps` counts the live ones by step and status, in the order of the steps."""

    name: str
    definition: Definition | None
    counts: dict[str, int]
    groups: list[tuple[Status, RunGroup]]

    @property
    def steps(self) -> dict[str, Counter[str]]:
        names = self.definition.steps if self.definition else ()
        found: dict[str, Counter[str]] = {name: Counter() for name in names}
        for status, group in self.groups:
            found.setdefault(group.step, Counter())[status] += group.size
        return found

    @property
    def sampled(self) -> bool:
        return any(self.counts[status] > COUNT_WINDOW for status in LIVE)


class Trouble(NamedTuple):
    """Runs that are stuck alike. `example` is the oldest of them."""

    cause: str
    status: Status
    flow: FlowSummary
    group: RunGroup
    example: Run | None = None


def summary(engine: Engine, name: str, now: datetime) -> FlowSummary:
    cutoffs, groups = browsing.cutoffs(engine, now), []
    with engine.database.connect() as connection:
        counts = flow_counts(connection, name, now - _RECENT, COUNT_WINDOW)
        for status in filter(counts.get, LIVE):
            groups += [(status, group) for group in run_groups(connection, name, status.value, cutoffs, COUNT_WINDOW)]
    definition = engine.registry.get(name)
    if definition is None and groups:
        definition = next((browsing.definition_of(engine, run) for run in browsing.latest(engine, name, 1)), None)
    return FlowSummary(name, definition, counts, groups)


def troubles(engine: Engine, flows: list[FlowSummary]) -> tuple[list[Trouble], int]:
    """The largest groups, those of one cause together, and how many groups there are."""
    every = [
        Trouble(group.error_type or CAUSES[group.trouble], status, flow, group)
        for flow in flows
        for status, group in flow.groups
        if group.error_type or group.trouble in CAUSES
    ]
    weight: Counter[str] = Counter()
    for trouble in every:
        weight[trouble.cause] += trouble.group.size
    shown = sorted(every, key=lambda each: (-weight[each.cause], each.cause, -each.group.size))[:_MOST_TROUBLES]
    examples = {run.id: run for run in browsing.runs(engine, [trouble.group.oldest_id for trouble in shown])}
    return [trouble._replace(example=examples.get(trouble.group.oldest_id)) for trouble in shown], len(every)
