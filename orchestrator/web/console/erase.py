"""The confirmation that erases a run, with all that holds its data."""

from __future__ import annotations

from dataclasses import replace

from starlette.responses import Response

from orchestrator.client import browsing, reading, selection
from orchestrator.client.targets import target_for
from orchestrator.display import consequences
from orchestrator.display.text import counted
from orchestrator.errors import InvalidTransition
from orchestrator.runtime.engine import log
from orchestrator.web.console import action_forms
from orchestrator.web.console.call import Call, whole_number


def confirmation(call: Call) -> Response:
    """A page of its own, since the count reads every descendant and the run's page is read again and again."""
    engine, run_id = call.engine, reading.run_id_of(call.path["id"])
    if call.read_only:
        return call.redirect(f"/runs/{run_id}")
    last_entry = browsing.last_entry(engine, run_id)
    row = reading.load(engine, run_id, state=False)
    target = target_for("cancel", row, last_entry)
    return call.page(
        "erase.html",
        row=row,
        erasable=selection.erasable(engine, run_id),
        target=action_forms.encoded(replace(target, status=row.status) if row.status.ended else target),
        sentences=consequences.of_one(engine, "erase", row),
    )


def submit(call: Call) -> Response:
    run_id, force = reading.run_id_of(call.path["id"]), bool(call.form.get("force"))
    selection.still_as_seen(call.engine, action_forms.sent_for(run_id, call.form))
    count = call.flows.erase(run_id, dry_run=True, force=force)
    if count != whole_number(call.form, "count"):
        raise InvalidTransition(
            f"This would now erase {counted(count, 'run')}, and not what you saw. Look at it again."
        )
    erased = call.flows.erase(run_id, force=force)
    log.info("%r erased %s.", call.by, counted(erased, "run"))  # no history is left to name the caller
    return call.redirect("/runs", erased=erased)
