"""Carries out what is posted from a run's page."""

from __future__ import annotations

from starlette.responses import Response

from orchestrator import controls, reading, signalling
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, UnknownFlow
from orchestrator.options import one_of
from orchestrator.targets import RunTarget
from orchestrator.web.console import actions, consequences, forms
from orchestrator.web.console.call import Call, whole_number
from orchestrator.web.console.run import run_page
from orchestrator.web.console.wording import named
from orchestrator_stores import interventions
from orchestrator_stores.records import RunRow


def submit(call: Call) -> Response:
    run, action = reading.load(call.engine, call.path["id"], state=False), call.form.get("action", "")
    try:
        one_of(action, [*controls.ACTIONS, "rerun", "signal"], "The action", InvalidInput)
        if action == "signal":
            return call.redirect(f"/runs/{run.id}", sent=_signal(call, run))
        return call.redirect(f"/runs/{_act(call, action, run)}")
    except (InvalidInput, UnknownFlow) as error:
        return run_page(call, 422, str(error))
    except (InvalidTransition, DuplicateRun) as error:
        return run_page(call, 409, str(error))


def _act(call: Call, name: str, run: RunRow) -> str:
    """Returns the id of the run to look at next."""
    form, target = call.form, actions.decoded(call.form.get("target", ""))
    if target.run_id != run.id:
        raise InvalidInput("The form is for another run. Load the page again.")
    if name in ("restart", "rerun") and (ancestor := consequences.restarted_instead(call.engine, run)):
        raise InvalidTransition(f"A restart of this child would never reach {named(ancestor)}. Go to that run.")
    if name == "rerun":
        return _rerun(call, run, target)
    action = controls.action_named(
        name, by=call.by, reason=form.get("reason"), force=bool(form.get("force")), to_step=form.get("step") or None
    )
    return controls.perform(call.engine, action, target).id


def _rerun(call: Call, job: RunRow, target: RunTarget) -> str:
    with call.engine.database.connect() as connection:
        once = not interventions.restarted(connection, [job.id])
        target.check(connection, job)
    return call.flows.pipelines.rerun(job.id, expect_revision=call.form.get("revision", ""), by=call.by, once=once).id


def _signal(call: Call, run: RunRow) -> str:
    """Returns the signal's name. It is refused if the visit is over, or if another signal has come in the meantime."""
    name, plan = call.form.get("name", ""), call.engine.registry.find(run)
    visit, answers = whole_number(call.form, "visit"), whole_number(call.form, "answers")
    if visit is None or answers is None:
        raise InvalidInput("The form does not say which question it answers. Load the page again.")
    payload = None
    if plan and name in plan.signals:
        payload = forms.payload_of(plan.signals[name], call.form)
    signalling.signal(call.engine, run.id, name, payload, None, visit, None, by=call.by, answers=answers)
    return name
