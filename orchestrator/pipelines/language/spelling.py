"""Keeps a value such as `+4930123456`, `1.10` or `0x1F` as it was written, wherever text is wanted.

YAML reads these as numbers, and only the key above one tells whether it was meant as one. That is settled when
a pipeline is saved, so a stored version means the same to every worker.
"""

from __future__ import annotations

import re
from typing import Any

from orchestrator.pipelines.language.inputs import SPELLINGS
from orchestrator.pipelines.language.model import Cancellable, Case, Input, Node, Sleep, Subflow, Switch, keys_of
from orchestrator.pipelines.language.reading import Document
from orchestrator.pipelines.values import as_list, as_text, fits_a_float, is_number, member_keys

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NUMBER: Schema = {"type": "number"}
_UNTYPED: Schema = {}
_TEXT_KEYS = ("event", "label", "name", "node", "pipelineId", "signal", "task")
_PHONE_NUMBER = re.compile(r"\+[0-9]{7,}")


def settle_mapping(document: Document, model: type[Node], written: dict[str, Any], parameters: Schema) -> None:
    """Decide for each number in one mapping whether it was meant as text. `parameters` are those of its handler."""
    keys = keys_of(model)
    schemas = dict.fromkeys(model.evaluates, _UNTYPED) | {key: _TEXT for key in _TEXT_KEYS if key in keys}
    input_type = SPELLINGS.get(str(written.get("type")).lower())
    if "params" in model.model_fields:
        schemas |= {key: parameters.get("properties", {}).get(key, _UNTYPED) for key in written if key not in keys}
    elif model is Sleep:
        schemas |= {"millis": _NUMBER, "duration": _NUMBER}
    elif model is Cancellable:
        schemas["key"] = _TEXT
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
        for part in as_list(written.get("inputs")):
            if isinstance(part, dict):
                for name in part:
                    _keep_number_as_text(document, part, name)
    for key, schema in schemas.items():
        if key in written:
            _settle(document, written, key, schema, parameters.get("$defs", {}))


def _settle(document: Document, container: Any, key: str | int, schema: Schema, definitions: Schema) -> None:
    """Put the written text back in a member, and in all that it holds, wherever its JSON Schema takes text."""
    value, options = container[key], _options(schema, definitions)
    for member in member_keys(value):
        _settle(document, value, member, {"anyOf": [_of_member(each, member) for each in options]}, definitions)
    written = document.mark(container, key).spelling
    if written is None or isinstance(value, str):
        return
    types = {kind for option in options for kind in as_list(option.get("type", []))} - {"null"}
    number = as_text(value)
    if types == {"string"} or ("string" in types and written != number):
        container[key] = written
    elif is_number(value) and written != number and not types & {"number", "integer"}:
        if _PHONE_NUMBER.fullmatch(written) or (isinstance(value, float) and not fits_a_float(written)):
            container[key] = written
        else:
            remedy = f"Put quotes around it if it is text, or else write {number}."
            document.warn(container, key, f"{written} is read as the number {number}. {remedy}")


def _keep_number_as_text(document: Document, container: dict[str, Any], key: str, *, always: bool = False) -> None:
    """Put the written text back in place of a number that would be spelt otherwise or, with `always`, of any number."""
    value, written = container.get(key), document.mark(container, key).spelling
    if written is not None and is_number(value) and (always or written != as_text(value)):
        container[key] = written


def _options(schema: Schema, definitions: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with references followed."""
    if "$ref" in schema:
        return _options(definitions.get(schema["$ref"].rpartition("/")[2], {}), definitions)
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in schema:
            return [option for each in schema[keyword] for option in _options(each, definitions)]
    return [schema]


def _of_member(schema: Schema, member: str | int) -> Schema:
    if isinstance(member, int):
        leading = schema.get("prefixItems", [])
        found = leading[member] if member < len(leading) else schema.get("items")
    elif member in schema.get("properties", {}):
        found = schema["properties"][member]
    else:
        found = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    return found if isinstance(found, dict) else _UNTYPED
