"""Keeps a value such as `+4930123456`, `1.10` or `0x1F` as it was written, wherever text is wanted.

YAML reads these as numbers, and only the place where one stands tells whether it was meant as one. That is settled when
a pipeline is saved, so a stored version means the same to every worker.
"""

from __future__ import annotations

import re
from typing import Any

from orchestrator.pipelines.errors import Fault
from orchestrator.pipelines.handlers.base import Handler
from orchestrator.pipelines.language.inputs import SPELLINGS
from orchestrator.pipelines.language.model import (
    Case,
    HandlerTask,
    InlineTask,
    Input,
    Node,
    Sleep,
    Subflow,
    Switch,
    keys_of,
)
from orchestrator.pipelines.language.reading import Document
from orchestrator.pipelines.values import as_text, fits_a_float, is_number

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NUMBER: Schema = {"type": "number"}
_UNTYPED: Schema = {}
_TEXT_KEYS = ("label", "name", "node", "pipelineId", "signal", "task")
_PHONE_NUMBER = re.compile(r"\+[0-9]{7,}")


def settle_mapping(document: Document, model: type[Node], written: dict[str, Any], handler: Handler | None) -> None:
    """Decide for each number in one mapping of a pipeline whether it was meant as text."""
    keys = keys_of(model)
    schemas = dict.fromkeys(model.evaluates, _UNTYPED) | {key: _TEXT for key in _TEXT_KEYS if key in keys}
    definitions = {}
    input_type = SPELLINGS.get(str(written.get("type")).lower())
    if model in (HandlerTask, InlineTask) and handler:
        properties, definitions = handler.schema.get("properties", {}), handler.schema.get("$defs", {})
        schemas |= {key: properties.get(key, _UNTYPED) for key in written if key not in keys}
    elif model is Sleep:
        schemas |= {"millis": _NUMBER, "duration": _NUMBER}
    elif model is Case:
        # Two texts match only if they are the same, and a number matches any text that spells it.
        _keep_number_as_text(document, written, "key", always=True)
    elif model is Switch:
        _keep_number_as_text(document, written, "expression")
    elif model is Input and input_type in ("string", "integer", "number"):
        schemas["default"] = _TEXT if input_type == "string" else _NUMBER
    elif model is Input:
        _keep_number_as_text(document, written, "default")
    elif model is Subflow:
        # As from a form: the subflow's own types convert the text.
        given = written.get("inputs")
        for part in given if isinstance(given, list) else [given]:
            if isinstance(part, dict):
                for name in part:
                    _keep_number_as_text(document, part, name)
    for key, schema in schemas.items():
        if key in written:
            _settle(document, written, key, schema, definitions)


def _settle(document: Document, container: Any, key: str | int, schema: Schema, definitions: Schema) -> None:
    """Put the written text back in a member, and in all that it holds, wherever its JSON Schema takes text."""
    value, options = container[key], _options(schema, definitions)
    if isinstance(value, dict | list):
        for member in value if isinstance(value, dict) else range(len(value)):
            inner = [found for option in options if (found := _of_member(option, member)) is not None]
            _settle(document, value, member, {"anyOf": inner}, definitions)
        return
    written = document.spelling(container, key)
    if written is None or isinstance(value, str):
        return
    types = {kind for option in options for kind in _types(option)}
    if types == {"string"} or ("string" in types and written != as_text(value)):
        container[key] = written
    elif is_number(value) and written != as_text(value) and not types & {"number", "integer"}:
        _settle_untyped(document, container, key, written)


def _keep_number_as_text(document: Document, container: dict[str, Any], key: str, *, always: bool = False) -> None:
    """Put the written text back in place of a number that would be spelt otherwise or, with `always`, of any number."""
    value, written = container.get(key), document.spelling(container, key)
    if written is not None and is_number(value) and (always or written != as_text(value)):
        container[key] = written


def _settle_untyped(document: Document, container: Any, key: str | int, written: str) -> None:
    if _PHONE_NUMBER.fullmatch(written) or (isinstance(container[key], float) and not fits_a_float(written)):
        container[key] = written
        return
    number = as_text(container[key])
    message = f"{written} is read as the number {number}. Put quotes around it if it is text, or else write {number}."
    document.warnings.append(Fault(document.line(container, key), message))


def _options(schema: Schema, definitions: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with references followed."""
    if "$ref" in schema:
        return _options(definitions.get(schema["$ref"].rpartition("/")[2], {}), definitions)
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in schema:
            return [option for each in schema[keyword] for option in _options(each, definitions)]
    return [schema]


def _types(schema: Schema) -> set[str]:
    kinds = schema.get("type", [])
    return ({kinds} if isinstance(kinds, str) else set(kinds)) - {"null"}


def _of_member(schema: Schema, member: str | int) -> Schema | None:
    if isinstance(member, int):
        leading = schema.get("prefixItems", [])
        found = leading[member] if member < len(leading) else schema.get("items")
    elif member in schema.get("properties", {}):
        found = schema["properties"][member]
    else:
        found = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    return found if isinstance(found, dict) else None
