"""Carries out what is posted from a run's page."""

from __future__ import annotations

from starlette.responses import Response

from orchestrator.client import actions, browsing, reading, signalling
from orchestrator.display.consequences import named
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, UnknownFlow
from orchestrator.validation import one_of
from orchestrator.web.console import action_forms, forms
from orchestrator.web.console.call import Call, whole_number
from orchestrator.web.console.run import run_page


def submit(call: Call) -> Response:
    run_id, action = reading.run_id_of(call.path["id"]), call.form.get("action", "")
    try:
        one_of(action, [*actions.ACTIONS, "rerun", "signal"], "The action", InvalidInput)
        if action == "signal":
            return call.redirect(f"/runs/{run_id}", sent=call.form.get("name"), message=_signal(call, run_id))
        return call.redirect(f"/runs/{_act(call, action, run_id)}")
    except (InvalidInput, UnknownFlow) as error:
        return run_page(call, 422, str(error))
    except (InvalidTransition, DuplicateRun) as error:
        return run_page(call, 409, str(error))


def _act(call: Call, name: str, run_id: str) -> str:
    """Returns the id of the run to look at next."""
    form, target = call.form, action_forms.sent_for(run_id, call.form)
    run = reading.load(call.engine, run_id, state=False)
    ancestor = browsing.restarted_instead(call.engine, run) if name in ("restart", "rerun") else None
    if ancestor:
        raise InvalidTransition(f"A restart of this child would never reach {named(ancestor)}. Go to that run.")
    if name == "rerun":
        return call.flows.pipelines.rerun(run_id, expect_revision=form.get("revision", ""), by=call.by, seen=target).id
    action = actions.action_named(
        name, by=call.by, reason=form.get("reason"), force=bool(form.get("force")), to_step=form.get("step") or None
    )
    return actions.perform(call.engine, action, target).id


def _signal(call: Call, run_id: str) -> int | None:
    """Returns the message's id. It is refused if another signal has come since, or if its step's visit is over."""
    run = reading.load(call.engine, run_id, state=False)
    name, definition = call.form.get("name", ""), call.engine.registry.find_or_described(run)
    visit, answers = whole_number(call.form, "visit"), whole_number(call.form, "answers")
    for_handler = definition is not None and name in definition.handlers
    if answers is None or (visit is None and not for_handler):
        raise InvalidInput("The form does not say which question it answers. Load the page again.")
    payload = None
    if definition and name in definition.signals:
        payload = forms.payload_of(definition.signals[name], call.form)
    sent = signalling.send(call.engine, run.id, name, payload, None, visit, by=call.by, answers=answers, asked=True)
    return sent.message_id
