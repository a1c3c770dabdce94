"""Form fields made from a signal's model or a pipeline's inputs, and values made from what was typed in them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from orchestrator.authoring.options import Signal
from orchestrator.authoring.schemas import schema_of
from orchestrator.client import exact_json
from orchestrator.errors import InvalidInput

Kind = Literal["text", "date", "number", "choice", "json", "password"]
SECRET = "secret."  # begins the name of a field whose value is never put on a page
YES_NO = (("true", "Yes"), ("false", "No"))
_LONGEST_NUMBER = 400
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_EXAMPLES = {"date-time": "2030-01-31T09:30:00Z", "time": "09:30", "duration": "PT5M", "array": "[]", "object": "{}"}


@dataclass(frozen=True)
class Field:
    """`choices` pair a value, as JSON, with its label. `name` is None for a payload that is one value."""

    name: str | None
    label: str
    kind: Kind
    required: bool = False
    nullable: bool = False
    hint: str = ""
    placeholder: str = ""
    choices: Sequence[tuple[str, str]] = ()

    @property
    def key(self) -> str:
        """Its name in the form, where a user's names must not meet the console's own."""
        if self.name is None:
            return "payload"
        return f"{SECRET}{self.name}" if self.kind == "password" else f"field.{self.name}"


def fields_of(signal: Signal) -> list[Field]:
    schema = schema_of(signal.model) if signal.adapter else {}
    top = _resolved(schema, schema)
    if "properties" not in top:
        return [_field(None, top, schema, required=bool(schema))]
    return fields_in(schema)


def fields_in(schema: dict[str, Any]) -> list[Field]:
    """One for each property of an object's JSON Schema."""
    top = _resolved(schema, schema)
    required = top.get("required", ())
    return [_field(name, each, schema, name in required) for name, each in top.get("properties", {}).items()]


def _resolved(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    return {**root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}


def _field(name: str | None, given: dict[str, Any], root: dict[str, Any], required: bool) -> Field:
    every = [_resolved(option, root) for option in given.get("anyOf", [given])]
    options = [option for option in every if option.get("type") != "null"]
    types = {str(option.get("type")) for option in options}
    schema = options[0] if len(options) == 1 else {}
    values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    choices = YES_NO if types == {"boolean"} and not values else [(json.dumps(each), str(each)) for each in values]
    kind: Kind = "json"
    if choices:
        kind = "choice"
    elif types <= {"integer", "number"}:
        kind = "number"
    elif types <= {"string", "number"}:  # a Decimal is either, and only text keeps its digits
        kind = "date" if schema.get("format") == "date" else "text"
    default = given.get("default")
    example = _EXAMPLES.get(str(schema.get("format") or schema.get("type")), "")
    shown = example if default is None else default
    if not isinstance(shown, str):
        shown = json.dumps(shown)
    label = given.get("title") or (name or "payload").replace("_", " ").capitalize()
    return Field(name, label, kind, required, len(options) < len(every), given.get("description", ""), shown, choices)


def payload_of(signal: Signal, form: Mapping[str, str]) -> Any:
    """What was typed, with every digit of an amount. A field left blank takes its default."""
    typed, validated = _typed(fields_of(signal), form), None
    # Sending the signal reports what is wrong with it.
    with contextlib.suppress(ValidationError):
        validated = signal.adapter.validate_python(typed, by_name=True) if signal.adapter else None
    return exact_json.settle(typed, validated)


def _typed(fields: Sequence[Field], form: Mapping[str, str]) -> Any:
    values = {}
    for field in fields:
        text = form.get(field.key, "")
        if text if field.kind == "text" else text.strip():
            values[field.name] = text if field.kind in ("text", "date") else parsed(field, text)
        elif field.required and field.nullable:
            values[field.name] = None
    return values.get(None) if fields and fields[0].name is None else values


def parsed(field: Field, text: str) -> Any:
    if field.kind == "number":
        return _number(field, text.strip())
    try:
        return exact_json.parse(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{field.label} must be JSON ({error}).") from None


def _number(field: Field, text: str) -> int | float:
    """A number as a browser's number field sends it, which may be ".5" or "007". JSON allows neither."""
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        raise InvalidInput(f"{field.label} must be a number, such as 12 or 0.5.")
    return int(text) if text.lstrip("+-").isdigit() else float(text)
