"""One action on many runs. The confirmation carries their targets, so exactly what was counted is acted on."""

from __future__ import annotations

from dataclasses import replace

from starlette.responses import Response

from orchestrator.client import actions, browsing, bulk_actions, reading, selection
from orchestrator.display import consequences
from orchestrator.errors import InvalidInput
from orchestrator.validation import one_of
from orchestrator.web.console import action_forms, listing, rendering
from orchestrator.web.console.call import Call, whole_number
from orchestrator.web.console.pipelines import old_versions
from orchestrator_stores.enums import Status

MOST = 1000
_SAMPLE = 8


def confirmation(call: Call) -> Response:
    action, given = call.query.get("action", ""), listing.filters_of(call)
    one_of(action, actions.ACTIONS, "The action", InvalidInput)
    if call.read_only:
        return call.redirect("/runs", **given)
    ticked = [reading.run_id_of(text) for text in call.request.query_params.getlist("run")[:MOST]]
    engine, which = call.engine, browsing.to_filter(call.engine, given)
    statuses = tuple(map(Status, which.statuses or Status))
    if not ticked and len(statuses) > 1:
        statuses = tuple(status for status in statuses if status in bulk_actions.usual_statuses(action, which.step))
    if ticked:
        chosen, more = selection.among(engine, action, browsing.rows(engine, ticked), statuses, None), False
    elif "parent" in call.query:
        parent, visit = reading.run_id_of(call.query["parent"]), whole_number(call.query, "spawn") or 0
        chosen, more = selection.children(engine, action, parent, visit, statuses, MOST)
    else:
        chosen, more = selection.matching(engine, action, replace(which, statuses=statuses), MOST)
    runs = [each.run for each in chosen]
    sentences = consequences.of_many(engine, action, runs)
    if action == "restart":
        sentences += old_versions(call, [(run.flow, run.version) for run in runs])
    return call.page(
        "bulk.html",
        action=action,
        done=actions.DONE[action],
        given=given,
        back=_back(call),
        ticked=len(ticked),
        statuses=statuses,
        targets=[action_forms.encoded(each.target) for each in chosen],
        sentences=sentences,
        more=more,
        sample=browsing.masked(engine, runs[:_SAMPLE]),
    )


def _back(call: Call) -> str:
    """The address of the list that the runs were chosen in."""
    if parent := call.query.get("parent"):
        return rendering.url(call.request, f"/runs/{reading.run_id_of(parent)}", spawn=call.query.get("spawn"))
    return rendering.url(call.request, "/runs", **listing.filters_of(call))


def perform(call: Call) -> Response:
    name, texts = call.form.get("action", ""), call.form.get("targets", "").split()
    action = actions.action_named(name, by=call.by, reason=call.form.get("reason"))
    if len(texts) > MOST:
        raise InvalidInput(f"The console acts on at most {MOST:,} runs at a time.")
    given, statuses = listing.filters_of(call), call.form.get("statuses", "").split()
    which = reading.to_filter(call.engine, {"step": given.get("step"), "error": given.get("error"), "status": statuses})
    targets = [replace(action_forms.decoded(text), filter=which) for text in sorted(set(texts))]
    back, outage = _back(call), None
    try:
        report = bulk_actions.perform_many(call.engine, action, targets)
    except bulk_actions.BulkInterrupted as error:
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
