"""The first page: how many runs stand where, and which need a person. Also one flow's page."""

from __future__ import annotations

from collections import Counter

from starlette.responses import Response

from orchestrator import validation
from orchestrator.authoring.definition import Definition
from orchestrator.client import browsing, overview
from orchestrator.display import dump
from orchestrator.display.drawing import Drawing, Mark, draw
from orchestrator.display.graph import END, START, graph_of
from orchestrator.errors import UnknownFlow
from orchestrator.runtime import stalls
from orchestrator.web.console.call import Call
from orchestrator_stores.enums import Status


def overview_page(call: Call) -> Response:
    engine = call.engine
    flows = [overview.summary(engine, name, call.now) for name in browsing.flow_names(engine)]
    troubles, groups = overview.troubles(engine, flows)
    schedules = dump.describe_schedules(engine)
    late = call.now - browsing.LATE
    return call.page(
        "overview.html",
        flows=flows,
        troubles=troubles,
        groups=groups,
        schedules=schedules,
        overdue_schedules=[each for each in schedules if each["next_at"] and each["next_at"] < late],
        workers=stalls.live_workers(engine),
        old_snapshot=stalls.old_snapshot(engine),
    )


def go_to_overview(call: Call) -> Response:
    """For the addresses of signing in and out, which people bookmark and which have no page of their own."""
    return call.redirect("/")


def flow_page(call: Call) -> Response:
    engine, name = call.engine, validation.name(call.path["name"], "A flow's name")
    flow = overview.summary(engine, name, call.now)
    runs = browsing.latest(engine, name, 10)
    flow.definition = flow.definition or next((browsing.definition_of(engine, run) for run in runs), None)
    if not runs and not flow.definition:
        raise UnknownFlow(f"There is no flow named {name!r}, and no run of one.")
    troubles, groups = overview.troubles(engine, [flow])
    return call.page(
        "flow.html",
        flow=flow,
        drawing=flow.definition and outline(flow.definition, flow.steps),
        troubles=troubles,
        groups=groups,
        runs=runs,
    )


def outline(definition: Definition, steps: dict[str, Counter[str]]) -> Drawing:
    """A flow's graph, with the live runs at each step."""
    graph = graph_of(definition)
    marks = dict.fromkeys((START, END), Mark("outline", ""))
    for name in graph.nodes.keys() - {START, END}:
        if here := steps.get(name):
            text = ", ".join(f"{size:,} {status}" for status, size in here.most_common())
            marks[name] = Mark(Status.PAUSED if here[Status.PAUSED] else here.most_common(1)[0][0], text)
        else:
            marks[name] = Mark("outline", next(iter(graph.nodes[name].notes), ""))
    return draw(graph, marks)
