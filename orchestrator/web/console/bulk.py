"""One action on many runs. The confirmation carries their targets, so exactly what was counted is acted on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from starlette.responses import Response

from orchestrator.client import actions, reading
from orchestrator.client.targets import RunTarget
from orchestrator.errors import InvalidInput
from orchestrator.machine import position
from orchestrator.validation import one_of
from orchestrator.web.console import action_forms, consequences, listing, rendering
from orchestrator.web.console.call import Call, whole_number
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports import browsing
from orchestrator_stores.runs import queries

MOST = 1000
_SAMPLE, _SEARCHES = 8, 20


class Chosen(NamedTuple):
    run: RunRow
    target: RunTarget


def confirmation(call: Call) -> Response:
    action, given = call.query.get("action", ""), listing.filters_of(call)
    one_of(action, actions.ACTIONS, "The action", InvalidInput)
    if call.read_only:
        return call.redirect("/runs", **given)
    ticked = [reading.run_id_of(text) for text in call.request.query_params.getlist("run")[:MOST]]
    which = listing.search_of(call, given)
    statuses = tuple(map(Status, which.statuses or Status))
    if not ticked and len(statuses) > 1:
        statuses = tuple(status for status in statuses if status in actions.usual_statuses(action, which.step))
    if ticked:
        with call.engine.database.connect() as connection:
            rows = browsing.read_runs(connection, ticked)
        chosen, more = _choose(call, action, rows, statuses, None), False
    elif "parent" in call.query:
        chosen, more = _children(call, action, statuses)
    else:
        chosen, more = _matching(call, action, replace(which, statuses=statuses))
    runs = [each.run for each in chosen]
    return call.page(
        "bulk.html",
        action=action,
        done=actions.DONE[action],
        causes=listing.CAUSES,
        given=given,
        back=_back(call),
        ticked=len(ticked),
        statuses=statuses,
        targets=[action_forms.encoded(each.target) for each in chosen],
        sentences=consequences.of_many(call, action, runs),
        more=more,
        sample=listing.presentable(call.engine, runs[:_SAMPLE]),
    )


def _back(call: Call) -> str:
    """The address of the list that the runs were chosen in."""
    if parent := call.query.get("parent"):
        return rendering.url(call.request, f"/runs/{reading.run_id_of(parent)}", spawn=call.query.get("spawn"))
    return rendering.url(call.request, "/runs", **listing.filters_of(call))


def _children(call: Call, action: str, statuses: Sequence[Status]) -> tuple[list[Chosen], bool]:
    """At most `MOST` children of one spawn, and whether there may be more."""
    parent, visit = reading.run_id_of(call.query["parent"]), whole_number(call.query, "spawn") or 0
    rows: list[RunRow] = []
    with call.engine.database.connect() as connection:
        for status in statuses:
            rows += browsing.children(connection, parent, visit, status.value, 0, MOST + 1)
    return _choose(call, action, rows[:MOST], statuses, queries.Filter(statuses=statuses)), len(rows) > MOST


def _matching(call: Call, action: str, which: browsing.Search) -> tuple[list[Chosen], bool]:
    """At most `MOST` runs, and whether there may be more."""
    if not which.statuses:
        return [], False
    chosen: list[Chosen] = []
    for _ in range(_SEARCHES):
        found, rows = listing.find(call.engine, which, MOST)
        chosen += _choose(call, action, rows, which.statuses, queries.Filter(statuses=which.statuses))
        if found.resume is None or len(chosen) >= MOST:
            break
        which = replace(which, high=found.resume)
    if which.cause:  # no filter can check that a run is still stuck, but one that has moved has a new fence
        chosen = [Chosen(run, replace(target, fence=run.fence)) for run, target in chosen]
    return chosen[:MOST], len(chosen) > MOST or found.resume is not None


def _choose(
    call: Call, action: str, rows: Sequence[RunRow], statuses: Sequence[str], which: queries.Filter | None
) -> list[Chosen]:
    """Those of the rows that the action fits."""
    fitting = {run.id: run for run in rows if run.status in statuses and action in actions.available(call.engine, run)}
    if action == "cancel":  # a run that is ending can be cancelled only by force, on its own page
        fitting = {run.id: run for run in fitting.values() if not position.is_ending(run)}
    targets = actions.select_among(call.engine, action, list(fitting.values()), which)
    return [Chosen(fitting[target.run_id], target) for target in targets]


def perform(call: Call) -> Response:
    name, texts = call.form.get("action", ""), call.form.get("targets", "").split()
    action = actions.action_named(name, by=call.by, reason=call.form.get("reason"))
    if len(texts) > MOST:
        raise InvalidInput(f"The console acts on at most {MOST:,} runs at a time.")
    given, statuses = listing.filters_of(call), call.form.get("statuses", "").split()
    which = queries.Filter(step=given.get("step"), error_type=given.get("error"), statuses=statuses)
    targets = [replace(action_forms.decoded(text), filter=which) for text in sorted(set(texts))]
    back, outage = _back(call), None
    try:
        report = actions.perform_many(call.engine, action, targets)
    except actions.BulkInterrupted as error:
        report, outage = error.report, str(error.__cause__)
    remaining = targets[len(report.done) + len(report.refused) :]
    # Not `call.page`, which may ask the database for the time.
    return rendering.render(
        call.request,
        "bulk_report.html",
        503 if outage else 200,
        call=call,
        word=actions.DONE[name],
        report=report,
        outage=outage,
        untouched=[target.run_id for target in remaining],
        remaining=[action_forms.encoded(target) for target in remaining],
        back=back,
    )
