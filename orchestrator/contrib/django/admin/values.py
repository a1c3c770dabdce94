"""The inputs in which a run's fields and a signal's payload are typed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django import forms
from pydantic import ValidationError

from orchestrator import redaction
from orchestrator.authoring.options import Signal
from orchestrator.authoring.schemas import schema_of
from orchestrator.client import exact_json
from orchestrator.display.text import safe
from orchestrator.errors import InvalidInput
from orchestrator.snapshots import Run

_LONGEST = 10_000
# By field: whether it is typed as text rather than as JSON, and what its input holds, or None if that is withheld.
Shown = Mapping[str, list[Any]]


def shown_fields(run: Run) -> Shown:
    """`run` is not masked. A value is shown only if all of it may be, so that no mask can be written back."""
    masked, shown = run.masked().state, {}
    for name, value in run.state.items():
        if name not in masked or safe(name) != name:
            continue
        is_text = isinstance(value, str)
        text = value if is_text else json.dumps(value, indent=2, ensure_ascii=False)
        hidden = name in run.redacted or masked[name] != value or redaction.MASK in text
        shown[name] = [is_text, None if hidden or safe(text) != text or len(text) > _LONGEST else text]
    return shown


def patch_inputs(shown: Shown) -> dict[str, Any]:
    inputs = {}
    for name, (is_text, text) in shown.items():
        hint = "" if is_text else "As JSON."
        if text is None:
            hint = f"Not shown. Leave it empty to keep it, or type the whole new value. {hint}"
            widget = forms.PasswordInput({"class": "vLargeTextField", "autocomplete": "new-password"})
        elif "\n" in text:
            widget = forms.Textarea({"class": "vLargeTextField", "rows": min(text.count("\n") + 2, 12)})
        else:
            widget = forms.TextInput({"class": "vLargeTextField"})
        inputs[f"field.{name}"] = forms.CharField(
            label=name, initial=text, required=False, strip=False, help_text=hint, widget=widget
        )
    return inputs


def changes_in(typed: Mapping[str, str], shown: Shown) -> dict[str, Any]:
    """The fields that were edited. `typed` is what was posted."""
    changes = {}
    for name, (is_text, before) in shown.items():
        # A browser sends every line break as CRLF.
        text = typed.get(f"field.{name}", before or "").replace("\r\n", "\n")
        if text == (before or ""):
            continue
        value = text if is_text else exact_json.settle(_parsed(name, text))
        if redaction.MASK in json.dumps(value):
            raise InvalidInput(f"{name} holds the mask that stands for a hidden value. Type the real value.")
        changes[name] = value
    if not changes:
        raise InvalidInput("No field was changed.")
    return changes


def payload_input(signal: Signal) -> Any:
    schema = schema_of(signal.model) if signal.adapter else {}
    described = []
    for name, field in schema.get("properties", {}).items():
        notes = [field.get("type"), "required" if name in schema.get("required", ()) else "optional"]
        described.append(f"{name} ({', '.join(str(note) for note in notes if note)})")
    hint = f"A JSON object with {', '.join(described)}." if described else "As JSON. Leave it empty to send none."
    widget = forms.Textarea({"class": "vLargeTextField", "rows": 6})
    return forms.CharField(required=False, help_text=hint, widget=widget)


def payload_in(text: str, signal: Signal) -> Any:
    """What was typed, with every digit of an amount."""
    typed, validated = _parsed("The payload", text) if text else None, None
    with suppress(ValidationError):  # sending the signal reports what is wrong with it
        validated = signal.adapter.validate_python(typed, by_name=True) if signal.adapter else None
    return exact_json.settle(typed, validated)


def _parsed(what: str, text: str) -> Any:
    try:
        return exact_json.parse(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} must be JSON, with text in double quotes ({error}).") from None
