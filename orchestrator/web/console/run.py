"""One run's page."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import sqlalchemy as sa
from starlette.responses import PlainTextResponse, Response

from orchestrator.authoring.definition import Definition
from orchestrator.client import actions, reading, signalling
from orchestrator.client.targets import target_for
from orchestrator.client.views import current_entry, history_entry
from orchestrator.errors import InvalidInput
from orchestrator.machine import position
from orchestrator.pipelines import naming
from orchestrator.pipelines.saved import SavedPipeline
from orchestrator.validation import one_of
from orchestrator.web.console import action_forms, children, consequences, forms, journey, timeline, wording
from orchestrator.web.console.call import Call, whole_number
from orchestrator_stores.records import Entry, RunRow
from orchestrator_stores.reports import browsing
from orchestrator_stores.runs import interventions

ENTRIES = 50


class Stretch(NamedTuple):
    entries: list[Entry]
    earliest: bool
    latest: bool


class Dialog(NamedTuple):
    """The confirmation of one action. Its `id` changes when the run leaves the place that it is for."""

    id: str
    target: str
    sentences: list[str]


class Restarting(NamedTuple):
    """What bears on the restart of an ended run. `latest` is a job's pipeline, and `obstacle` why it starts no job."""

    instead: RunRow | None = None
    latest: SavedPipeline | None = None
    obstacle: str | None = None


def run_page(call: Call, status: int = 200, problem: str | None = None) -> Response:
    engine, run_id = call.engine, reading.run_id_of(call.path["id"])
    # These go into the forms, and are read first so that they are never newer than what the page shows.
    answers = signalling.answers(engine, run_id)
    with engine.database.connect() as connection:
        last_entry = interventions.last_entry_ids(connection, [run_id]).get(run_id, 0)
    row = reading.load(engine, run_id)
    definition = engine.registry.find(row)
    whole = reading.snapshots(engine, [row])[0]
    with engine.database.connect() as connection:
        stretch = _stretch(connection, call, row)
        strides = browsing.strides(connection, row.id)
        relatives = browsing.read_runs(connection, [row.parent_id]) if row.parent_id else []
        restarted = row.status.ended and bool(interventions.restarted(connection, [row.id]))
    entries = [history_entry(entry) for entry in stretch.entries]
    # The attempt may have ended between the two reads.
    over = any(entry.kind == "attempt" and (entry.ended_at or row.updated_at) > row.updated_at for entry in entries)
    if stretch.latest and not over and (current := current_entry(row)):
        entries.append(current)
    restarting, sent = restarting_of(call, row), call.query.get("sent")
    same_question = (call.form.get("visit"), call.form.get("answers")) == (str(row.visit), str(answers))
    return call.page(
        "run.html",
        status,
        problem=problem,
        run=whole.masked(),
        row=row,
        definition=definition,
        pipeline=naming.id_in(row.flow) if naming.is_job(row.flow) or naming.is_branch(row.flow) else None,
        parent=next(iter(relatives), None),
        drawing=journey.drawing_of(row, definition, strides),
        stretch=stretch,
        moments=timeline.moments(whole, definition, entries, call.now, latest=stretch.latest),
        children=children.page_of(call, row, definition),
        page_size=children.PAGE,
        dialogs=_dialogs(call, row, last_entry, restarting),
        skipped_part=consequences.skipped_part(row, definition),
        doomed=position.is_ending(row),
        restarting=restarting,
        restarted=restarted,
        signals=_signals(row, definition),
        answers=answers,
        refilled=call.form.get("name") if same_question else None,
        sent=sent if definition and sent in definition.signals and not problem else None,
    )


def restarting_of(call: Call, run: RunRow) -> Restarting:
    if not run.status.ended:
        return Restarting()
    if instead := consequences.restarted_instead(call.engine, run):
        return Restarting(instead=instead)
    if not naming.is_job(run.flow):
        return Restarting()
    pipeline = naming.id_in(run.flow)
    if obstacle := call.flows.pipelines.why_not_start(pipeline):
        return Restarting(obstacle=obstacle)
    return Restarting(latest=call.flows.pipelines.get(pipeline))


def _dialogs(call: Call, run: RunRow, last_entry: int, restarting: Restarting) -> dict[str, Dialog]:
    if call.read_only or restarting.instead or restarting.obstacle:
        return {}
    dialogs = {}
    for action in actions.available(call.engine, run):
        target = target_for(action, run, last_entry)
        sentences = consequences.of_one(call, action, run)
        dialogs[action] = Dialog(
            f"{action}-{action_forms.position_of(target)}", action_forms.encoded(target), sentences
        )
    return dialogs


def _stretch(connection: sa.Connection, call: Call, run: RunRow) -> Stretch:
    before, after = (whole_number(call.query, name) for name in ("before", "after"))
    found = browsing.entries(connection, run.id, ENTRIES + 1, before, after)
    more = len(found) > ENTRIES
    if after is not None:
        return Stretch(found[:ENTRIES], after == 0, not more)
    return Stretch(found[-ENTRIES:], not more, before is None)


def _signals(run: RunRow, definition: Definition | None) -> dict[str, list[forms.Field]]:
    """Those that this visit waits for, but for one that has come and is yet to be read."""
    return {
        name: forms.fields_of(definition.signals[name])
        for name, mailbox in (run.wait.awaits).items()
        if definition and name in definition.signals and position.takes(run, name, run.visit)
        if mailbox or name not in (run.wait.unread)
    }


def whole_value(call: Call) -> Response:
    """A value that the run's page cuts off, as plain text and masked in the same way."""
    run, part = call.flows.get(call.path["id"]), call.path["part"]
    one_of(part, ("state", "result", "context", "output"), "The part of a run", InvalidInput)
    value: Any
    if part == "output":
        entry_id = whole_number(call.query, "entry") or 0
        entries = run.masked_history(call.flows.history(run.id, limit=1, after=entry_id - 1))
        if not entries or entries[0].id != entry_id:
            raise InvalidInput(f"Run {run.id} has no history entry {entry_id}.")
        value = entries[0].output
    else:
        value = getattr(run.masked(), part)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return PlainTextResponse(wording.shown(text))
