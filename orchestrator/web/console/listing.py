"""The list of runs and its filters."""

from __future__ import annotations

from starlette.responses import Response

from orchestrator import validation
from orchestrator.client import browsing
from orchestrator.web.console.call import Call, whole_number

PAGE = 50


def filters_of(call: Call) -> dict[str, str]:
    texts = {name: call.query.get(name, "").strip() for name in browsing.FILTERS}
    return {name: validation.name(text, name) for name, text in texts.items() if text}


def runs_page(call: Call) -> Response:
    engine, given, before = call.engine, filters_of(call), call.query.get("before")
    found = browsing.search(engine, browsing.to_filter(engine, given, before), PAGE)
    flows = {definition.name: definition for definition in engine.registry.known()}
    definitions = [flows[given["flow"]]] if given.get("flow") in flows else flows.values()
    return call.page(
        "runs.html",
        given=given,
        before=before,
        erased=whole_number(call.query, "erased"),
        found=found,
        runs=browsing.runs(engine, found.ids),
        flows=browsing.flow_names(engine),
        steps=sorted({step for definition in definitions for step in definition.steps}),
    )
