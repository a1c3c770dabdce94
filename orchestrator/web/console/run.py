"""One run's page."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from starlette.responses import PlainTextResponse, Response

from orchestrator.authoring.definition import CANVAS
from orchestrator.canvas.outline import outline
from orchestrator.client import actions, browsing, reading, restarting, selection
from orchestrator.client.targets import target_for
from orchestrator.display import canvas_graph, consequences, run_graph, timeline
from orchestrator.display.drawing import Drawing
from orchestrator.errors import InvalidInput
from orchestrator.pipelines import naming
from orchestrator.validation import one_of
from orchestrator.web.console import action_forms, children, forms, stream, wording
from orchestrator.web.console.call import Call, whole_number
from orchestrator.web.console.pipelines import old_versions

ENTRIES = 50


class Dialog(NamedTuple):
    """The confirmation of one action. Its `id` changes when the run leaves the place that it is for."""

    id: str
    target: str
    sentences: list[str]


def run_page(call: Call, status: int = 200, problem: str | None = None) -> Response:
    engine, sent = call.engine, call.query.get("sent")
    before, after = (whole_number(call.query, name) for name in ("before", "after"))
    detail = browsing.detail(engine, reading.run_id_of(call.path["id"]), ENTRIES, before, after)
    run, row, definition = detail.run, detail.row, detail.definition
    signals = definition.signals if definition else {}
    pipeline = naming.id_in(run.flow) if naming.is_job(run.flow) or naming.is_branch(run.flow) else None
    instead = browsing.restarted_instead(engine, row) if run.status.ended else None
    dialogs = {} if call.read_only or instead else _dialogs(call, detail)
    can_rerun = "restart" in dialogs and naming.is_job(run.flow)
    same_visit = call.form.get("visit") == str(run.visit) or call.form.get("name") in detail.handled
    same_question = same_visit and call.form.get("answers") == str(detail.answers)
    message, interrupted = whole_number(call.query, "message"), row.control.interrupted
    handling = interrupted.name if interrupted else None
    return call.page(
        "run.html",
        status,
        problem=problem,
        detail=detail,
        run=run,
        row=row,
        definition=definition,
        pipeline=pipeline,
        parent=next(iter(browsing.rows(engine, [run.parent_id])), None) if run.parent_id else None,
        drawing=_drawing(call, detail),
        moments=timeline.moments(run, definition, detail.entries, call.now, latest=detail.latest, handling=handling),
        stream=browsing.stream_tail(engine, run.id, stream.MOST_ITEMS),
        stream_limits=(stream.MOST_ITEMS, stream.LONGEST_ITEM),
        children=children.page_of(call, detail),
        page_size=children.PAGE,
        dialogs=dialogs,
        can_patch=actions.can_patch(engine, row) and definition is not None,
        skipped_part=consequences.skipped_part(row, definition),
        is_ending=not selection.can_cancel_gently(row),
        instead=instead,
        obstacle=restarting.restart_refusal(engine, row) if run.status.ended else None,
        latest=call.flows.pipelines.get(naming.id_in(run.flow)) if can_rerun else None,
        signals={name: forms.fields_of(signals[name]) for name in detail.signals if name in signals},
        handled={name: forms.fields_of(signals[name]) for name in detail.handled},
        answer=browsing.answer(engine, run.id, message) if message and sent in signals and not problem else None,
        refilled=call.form.get("name") if same_question else None,
        sent=sent if sent in signals and not problem else None,
    )


def _drawing(call: Call, detail: browsing.RunDetail) -> Drawing:
    if detail.run.flow.startswith(CANVAS):
        return canvas_graph.drawing_of(outline(call.engine, detail.row), detail.run.status)
    return run_graph.drawing_of(detail.row, detail.definition, detail.attempts)


def _dialogs(call: Call, detail: browsing.RunDetail) -> dict[str, Dialog]:
    dialogs, names = {}, actions.available(call.engine, detail.row)
    if actions.can_wake(detail.row, call.now):
        names = ["wake", *names]
    for action in names:
        target = target_for(action, detail.row, detail.last_entry)
        sentences = consequences.of_one(call.engine, action, detail.row)
        if action == "restart":
            sentences += old_versions(call, [(detail.run.flow, detail.run.version)])
        name = f"{action}-{action_forms.position_of(target)}"
        dialogs[action] = Dialog(name, action_forms.encoded(target), sentences)
    return dialogs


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
