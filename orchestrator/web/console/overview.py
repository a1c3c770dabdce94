"""The first page: how many runs stand where, and which need a person. Also one flow's page."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from starlette.responses import Response

from orchestrator import validation
from orchestrator.authoring.definition import Definition
from orchestrator.display import dump
from orchestrator.display.graph import END, START, graph_of
from orchestrator.errors import UnknownFlow
from orchestrator.runtime import stalls
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run
from orchestrator.web.console import listing
from orchestrator.web.console.call import Call
from orchestrator.web.console.drawing import Drawing, Mark, draw
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.reports import browsing
from orchestrator_stores.reports.browsing import COUNT_WINDOW, Crowd

_RECENT = timedelta(hours=24)
_MOST_TROUBLES = 20


@dataclass
class Standing:
    """One flow's runs. `steps` counts the live ones by step and status, in the order of the steps."""

    name: str
    definition: Definition | None
    counts: dict[str, int]
    crowds: list[tuple[Status, Crowd]]

    @property
    def steps(self) -> dict[str, Counter[str]]:
        found: dict[str, Counter[str]] = {
            name: Counter() for name in (self.definition.steps if self.definition else ())
        }
        for status, crowd in self.crowds:
            found.setdefault(crowd.step, Counter())[status] += crowd.size
        return found

    @property
    def sampled(self) -> bool:
        return any(self.counts[status] > COUNT_WINDOW for status in LIVE)


class Trouble(NamedTuple):
    """Runs that are stuck alike. `example` is the oldest of them."""

    cause: str
    status: Status
    flow: Standing
    crowd: Crowd
    example: Run | None = None


def _standing(engine: Engine, name: str, now: datetime) -> Standing:
    with engine.database.connect() as connection:
        counts = browsing.flow_counts(connection, name, now - _RECENT)
        crowds = [
            (status, crowd)
            for status in LIVE
            if counts[status]
            for crowd in browsing.crowds(connection, name, status.value, listing.cutoffs(engine, now))
        ]
    definition = engine.registry.flows.get(name)
    if definition is None and crowds:
        definition = next(map(engine.registry.find, listing.latest(engine, name, 1)), None)
    return Standing(name, definition, counts, crowds)


def _troubles(engine: Engine, flows: list[Standing]) -> tuple[list[Trouble], int]:
    """The largest groups, those of one cause together, and how many groups there are."""
    every = [
        Trouble(crowd.error_type or listing.CAUSES[crowd.trouble], status, flow, crowd)
        for flow in flows
        for status, crowd in flow.crowds
        if crowd.error_type or crowd.trouble in listing.CAUSES
    ]
    weight: Counter[str] = Counter()
    for trouble in every:
        weight[trouble.cause] += trouble.crowd.size
    shown = sorted(every, key=lambda each: (-weight[each.cause], each.cause, -each.crowd.size))[:_MOST_TROUBLES]
    with engine.database.connect() as connection:
        rows = browsing.read_runs(connection, [trouble.crowd.oldest_id for trouble in shown])
    examples = {run.id: run for run in listing.presentable(engine, rows)}
    return [trouble._replace(example=examples.get(trouble.crowd.oldest_id)) for trouble in shown], len(every)


def overview_page(call: Call) -> Response:
    engine = call.engine
    flows = [_standing(engine, name, call.now) for name in listing.flow_names(engine)]
    troubles, groups = _troubles(engine, flows)
    schedules = dump.describe_schedules(engine)
    late = call.now - listing.LATE
    return call.page(
        "overview.html",
        flows=flows,
        troubles=troubles,
        groups=groups,
        schedules=schedules,
        overdue_schedules=[each for each in schedules if each["next_at"] and each["next_at"] < late],
        workers=stalls.live_workers(engine),
    )


def go_to_overview(call: Call) -> Response:
    """For the addresses of signing in and out, which people bookmark and which have no page of their own."""
    return call.redirect("/")


def flow_page(call: Call) -> Response:
    engine, name = call.engine, validation.name(call.path["name"], "A flow's name")
    flow = _standing(engine, name, call.now)
    rows = listing.latest(engine, name, 10)
    flow.definition = flow.definition or next(map(engine.registry.find, rows), None)
    if not rows and not flow.definition:
        raise UnknownFlow(f"There is no flow named {name!r}, and no run of one.")
    troubles, groups = _troubles(engine, [flow])
    return call.page(
        "flow.html",
        flow=flow,
        drawing=flow.definition and outline(flow.definition, flow.steps),
        troubles=troubles,
        groups=groups,
        runs=listing.presentable(engine, rows),
    )


def outline(definition: Definition, steps: dict[str, Counter[str]]) -> Drawing:
    """A flow's graph, with the live runs at each step."""
    graph = graph_of(definition)
    marks = dict.fromkeys((START, END), Mark("outline", ""))
    for name in graph.nodes.keys() & definition.steps:
        if here := steps.get(name):
            text = ", ".join(f"{size:,} {status}" for status, size in here.most_common())
            marks[name] = Mark(Status.PAUSED if here[Status.PAUSED] else here.most_common(1)[0][0], text)
        else:
            marks[name] = Mark("outline", next(iter(graph.nodes[name].notes), ""))
    return draw(graph, marks)
