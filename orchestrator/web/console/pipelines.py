"""Pipelines: their list, the editor, earlier versions, and starting a job."""

from __future__ import annotations

import difflib
import json
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from starlette.responses import Response

from orchestrator import dump
from orchestrator.errors import InvalidInput, InvalidTransition, UnknownFlow
from orchestrator.options import one_of
from orchestrator.pipelines import PipelineChanged, naming
from orchestrator.pipelines.catalog import SavedPipeline
from orchestrator.pipelines.errors import InvalidPipeline
from orchestrator.pipelines.model import ENGINE_TASKS, CeleryTask, Input
from orchestrator.web.console import listing, overview
from orchestrator.web.console.call import Call, whole_number
from orchestrator.web.console.forms import YES_NO, Field, Kind
from orchestrator_stores.columns import digest

TRIGGERS = {"manual": "Manual", "cron": "Cron", "every": "Fixed interval", "at": "Once"}
_KINDS: dict[str | None, Kind] = {
    "integer": "number",
    "number": "number",
    "boolean": "choice",
    "list": "json",
    "object": "json",
}
_SETTINGS = {
    "name": "Name",
    "description": "Description",
    "trigger": "Trigger",
    "schedule": "When",
    "timezone": "Time zone",
}
_VERSIONS = 20
_EXAMPLE = """label: Greet someone

inputs:
  - name: name
    type: string
    required: true

tasks:
  - type: text/uppercase
    value: Hello ${name}
    output: greeting

outputs:
  - name: greeting
    value: ${greeting}
"""


class Conflict(NamedTuple):
    """How a refused save differs from the saved pipeline. A setting is its label, their value and the typed one."""

    lines: list[str]
    settings: list[tuple[str, str, str]]


def list_page(call: Call) -> Response:
    saved = [_shown(call, each) for each in call.flows.pipelines.list()]
    latest = {each.id: listing.latest(call.engine, naming.flow_name(each.id), 1) for each in saved}
    schedules = {schedule["name"]: schedule for schedule in dump.describe_schedules(call.engine)}
    return call.page("pipelines.html", pipelines=saved, latest=latest, schedules=schedules, flow_name=naming.flow_name)


def _shown(call: Call, saved: SavedPipeline) -> SavedPipeline:
    """Whoever can save a pipeline must get its text back whole. Nobody else sees a credential in it."""
    return saved.masked() if call.read_only else saved


def editor_page(call: Call) -> Response:
    return _editor(call, _saved(call))


def _saved(call: Call) -> SavedPipeline | None:
    if "id" not in call.path:
        return None
    return _shown(call, call.flows.pipelines.get(call.path["id"], whole_number(call.query, "version")))


def _editor(
    call: Call, saved: SavedPipeline | None, status: int = 200, typed: Mapping[str, str] | None = None, **values: Any
) -> Response:
    """`typed` is what the editor's form held, where it is shown again unsaved."""
    catalog, latest, draft = call.flows.pipelines, 0, _draft(saved)
    if typed is not None:
        draft |= {"active": "", **typed}
    if saved:
        versions = catalog.versions(saved.id, _VERSIONS)
        latest, flow = versions[0].version, naming.flow_name(saved.id)
        values |= {
            "flow": flow,
            "versions": versions,
            "inputs": [_field(entry) for entry in catalog.inputs(saved.id)],
            "drawing": overview.outline(catalog.definition(saved.id, saved.version), {}),
            "runs": listing.presentable(call.engine, listing.latest(call.engine, flow, 5)),
            "next_time": catalog.next_time(saved.id),
            "undeletable": None if call.read_only else catalog.why_not_delete(saved.id),
        }
    findings = None if call.read_only else catalog.check(draft["text"])
    return call.page(
        "pipeline.html",
        status,
        saved=saved,
        latest=latest,
        draft=draft,
        unsaved=typed is not None,
        faults=findings.faults if findings else [],
        warnings=findings.warnings if findings else [],
        triggers=TRIGGERS,
        task_types=_task_types(call),
        nonce=secrets.token_hex(8),
        **values,
    )


def _task_types(call: Call) -> list[str]:
    handlers = call.flows.handlers
    own = [kind for kind, task in ENGINE_TASKS.items() if task is not CeleryTask or handlers.celery_tasks]
    return sorted({*own, *(handler.type for handler in handlers)})


def _draft(saved: SavedPipeline | None) -> dict[str, str]:
    blank = dict.fromkeys(("id", "name", "description", "schedule", "timezone", "revision"), "")
    blank |= {"text": _EXAMPLE, "trigger": "manual", "active": "on"}
    if saved is None:
        return blank
    return {name: getattr(saved, name) or "" for name in blank}


def _field(entry: Input) -> Field:
    label, required = entry.label or entry.name, entry.required and entry.default is None
    if entry.secret:
        return Field(entry.name, label, "password", required=required)
    default = entry.default if isinstance(entry.default, str | None) else json.dumps(entry.default, ensure_ascii=False)
    return Field(entry.name, label, _KINDS.get(entry.type, "text"), required, placeholder=default or "", choices=YES_NO)


def submit(call: Call) -> Response:
    action = call.form.get("action", "")
    try:
        saved = _saved(call)
    except UnknownFlow:
        if action not in ("save", "check"):
            raise
        return _deleted_meanwhile(call)
    if saved and action == "run":
        return _start(call, saved)
    if saved and action in ("activate", "deactivate", "delete"):
        return _change(call, saved, action)
    one_of(action, ("save", "check"), "The action", InvalidInput)
    if action == "check":
        status = 422 if call.flows.pipelines.check(call.form.get("text", "")).faults else 200
        return _editor(call, saved, status, call.form, checked=True)
    try:
        return call.redirect(f"/pipelines/{_save(call, saved).id}")
    except InvalidPipeline:
        return _editor(call, saved, 422, call.form)
    except InvalidInput as error:
        return _editor(call, saved, 422, call.form, problem=str(error))
    except InvalidTransition as error:
        if saved is None:
            return _editor(call, None, 409, call.form, problem="A pipeline has that id already. Choose another.")
        if not isinstance(error, PipelineChanged):
            raise
        return _conflict(call, error.current) if error.current else _deleted_meanwhile(call)


def _save(call: Call, saved: SavedPipeline | None) -> SavedPipeline:
    """A save never turns a saved pipeline on or off. The form of an earlier version has no settings."""
    form, catalog, settings = call.form, call.flows.pipelines, {}
    text = form.get("text", "")
    if "trigger" in form:
        settings = _settings(form)
    if saved is None:
        pipeline_id, active = form.get("id", "").strip(), bool(form.get("active"))
        return catalog.save(pipeline_id, text, active=active, by=call.by, expect_version=0, **settings)
    is_new_text = _text_of(catalog.get(saved.id)) != text
    return catalog.save(
        saved.id, text if is_new_text else None, by=call.by, expect_revision=form.get("revision", ""), **settings
    )


def _settings(form: Mapping[str, str]) -> dict[str, Any]:
    trigger = form["trigger"]
    one_of(trigger, TRIGGERS, "The trigger", InvalidInput)
    settings: dict[str, Any] = {name: form.get(name, "").strip() for name in ("name", "description", "timezone")}
    settings[trigger] = True if trigger == "manual" else form.get("schedule", "")
    return settings


def _text_of(saved: SavedPipeline) -> str:
    """The text with the line ends that a form gives back."""
    return (saved.text or "").replace("\r\n", "\n")


def _conflict(call: Call, current: SavedPipeline) -> Response:
    """Shows the typed text against the saved one. Saving from that page replaces what it shows."""
    form, theirs = call.form, _draft(current)
    lines = difflib.unified_diff(_text_of(current).splitlines(), form.get("text", "").splitlines(), lineterm="")
    settings = [
        (label, theirs[name], form[name])
        for name, label in _SETTINGS.items()
        if name in form and form[name].strip() != theirs[name]
    ]
    problem = (
        f"The pipeline changed while you were editing. It is at version {current.version}, and is "
        f"{'active' if current.active else 'turned off'}. Take over what you want to keep, and save again."
    )
    conflict = Conflict(list(lines)[2:], settings)  # the first two lines would name the files
    return _editor(call, current, 409, {**form, "revision": current.revision}, problem=problem, conflict=conflict)


def _deleted_meanwhile(call: Call) -> Response:
    problem = "The pipeline was deleted while you were editing. Saving now makes it anew."
    return _editor(call, None, 409, {**call.form, "id": call.path["id"]}, problem=problem)


def _change(call: Call, saved: SavedPipeline, action: str) -> Response:
    catalog, revision = call.flows.pipelines, call.form.get("revision", "")
    try:
        if action == "delete":
            catalog.delete(saved.id, expect_revision=revision)
            return call.redirect("/pipelines")
        catalog.set_active(saved.id, action == "activate", expect_revision=revision)
        return call.redirect(f"/pipelines/{saved.id}")
    except InvalidTransition as error:
        return _editor(call, _saved(call), 409, problem=str(error))


def _start(call: Call, saved: SavedPipeline) -> Response:
    """The pipeline converts the texts by their inputs' types. One left blank takes its default."""
    catalog, form = call.flows.pipelines, call.form
    fields = [_field(entry) for entry in catalog.inputs(saved.id)]
    inputs = {field.name or "": form[field.key] for field in fields if form.get(field.key)}
    try:
        _require_version(form, saved.version)
        job = catalog.seed(saved.id, inputs)
        _require_version(form, job.definition.version)
        # A form that is sent again, because its reply was lost, leads to the job that it started.
        dedupe = digest(form["nonce"], ascii(inputs)) if form.get("nonce") else None
        return call.redirect(f"/runs/{call.flows.start(cast(Any, job), dedupe=dedupe).id}")
    except (InvalidInput, InvalidTransition) as error:
        return _editor(call, _saved(call), 422 if isinstance(error, InvalidInput) else 409, problem=str(error))


def _require_version(form: Mapping[str, str], version: int) -> None:
    if whole_number(form, "version") != version:
        raise InvalidTransition(f"The pipeline is at version {version} now. Look at it, and run it again.")
