"""The form that changes fields of a run's state."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.responses import Response

from orchestrator import redaction
from orchestrator.authoring.descriptions import FlowDescription
from orchestrator.authoring.schemas import schema_of
from orchestrator.client import actions, exact_json, reading, selection
from orchestrator.display import consequences
from orchestrator.display.text import inert, safe, without_passwords
from orchestrator.errors import InvalidInput
from orchestrator.snapshots import Run
from orchestrator.web.console import action_forms, forms
from orchestrator.web.console.call import Call

_LONGEST_SHOWN = 20_000


class _Input(NamedTuple):
    """`text` is what the field holds at first. `as_text` if what is typed is the value, and is not JSON."""

    field: forms.Field
    text: str
    as_text: bool


def form_page(call: Call) -> Response:
    run_id = reading.run_id_of(call.path["id"])
    if call.read_only:
        return call.redirect(f"/runs/{run_id}")
    return _page(call, selection.patchable(call.engine, run_id))


def submit(call: Call) -> Response:
    run_id = reading.run_id_of(call.path["id"])
    seen = selection.patchable(call.engine, run_id, action_forms.sent_for(run_id, call.form))
    try:
        changes = _changes(_inputs(seen), call.form)
        actions.perform(call.engine, actions.Patch.of(changes, call.by), seen.target)
    except InvalidInput as error:
        # A validator may quote a value.
        typed = [text for name, text in call.form.items() if name.startswith(forms.SECRET) and text]
        return _page(call, seen, 422, redaction.scrub(str(error), redaction.spelt_out({*typed, *seen.hidden})))
    return call.redirect(f"/runs/{run_id}")


def _page(call: Call, seen: selection.Patchable, status: int = 200, problem: str | None = None) -> Response:
    inputs = _inputs(seen)
    return call.page(
        "patch.html",
        status,
        problem=problem,
        row=seen.row,
        target=action_forms.encoded(seen.target),
        sentences=consequences.of_one(call.engine, "patch", seen.row),
        fields=[each.field for each in inputs],
        typed={each.field.key: call.form.get(each.field.key, each.text) for each in inputs},
    )


def _inputs(seen: selection.Patchable) -> list[_Input]:
    source, masked = seen.definition.source, seen.run.masked()
    schema = source.state if isinstance(source, FlowDescription) else schema_of(source)
    return [_input(field, seen.run, masked) for field in forms.fields_in(schema)]


def _input(field: forms.Field, run: Run, masked: Run) -> _Input:
    """A value that cannot be shown whole is not shown at all, so that no masked copy is ever sent back."""
    name = field.name or ""
    value, as_text = run.state.get(name), field.kind in ("text", "date")
    field = replace(field, label=name, required=False, placeholder="")
    whole = inert(json.dumps(value, indent=2, ensure_ascii=False))
    how = "" if as_text else ", as JSON"
    if name in run.redacted or masked.state.get(name) != value or without_passwords(whole) != whole:
        hint = f"Leave it empty to keep it, or enter the whole new value{how}."
        return _Input(replace(field, kind="password", hint=hint, placeholder="Hidden"), "", as_text)
    if len(whole) > _LONGEST_SHOWN:
        hint = "Leave it empty to keep it, or enter the whole new value."
        return _Input(replace(field, kind="json", hint=hint, placeholder="Too long to show"), "", False)
    if name not in run.state:  # its default applies
        return _Input(replace(field, kind="text" if as_text else "json", placeholder="Not set"), "", as_text)
    if value is None and field.nullable and field.kind != "json":
        return _Input(replace(field, kind="text" if as_text else field.kind), "", as_text)
    # A browser would change a value that does not fit its control, such as a line break in a one-line field.
    if as_text and isinstance(value, str) and safe(value) == value and "\n" not in value:
        return _Input(replace(field, kind="text"), value, True)
    if field.kind == "number" and type(value) in (int, float):
        return _Input(replace(field, kind="text" if len(whole) > 15 else "number"), whole, False)
    if field.kind == "choice" and json.dumps(value) in dict(field.choices):
        return _Input(field, json.dumps(value), False)
    return _Input(replace(field, kind="json"), whole, False)


def _changes(inputs: list[_Input], form: Mapping[str, str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for field, before, as_text in inputs:
        name, text = field.name or "", form.get(field.key, before)
        if text == before:
            continue
        if redaction.MASK in text and redaction.MASK not in before:
            raise InvalidInput(f"{name} holds {redaction.MASK}, which only stands for a value. Enter the value itself.")
        if not text and field.nullable:
            changes[name] = None
        else:
            changes[name] = text if as_text else forms.parsed(field, text)
    if not changes:
        raise InvalidInput("Every field is as it was. Change at least one.")
    settled: dict[str, Any] = exact_json.settle(changes)
    return settled
