"""Keeps a value such as `+4930123456`, `1.10` or `0x1F` as it was written, wherever text is wanted.

YAML reads these as numbers, and only the place where one stands tells whether it was meant as one. That is settled when
a pipeline is saved, so a stored version means the same to every worker.
"""

from __future__ import annotations

import re
from typing import Any

from orchestrator.pipelines.errors import Fault
from orchestrator.pipelines.reading import Document
from orchestrator.pipelines.values import as_text, fits_a_float, is_number

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}
UNTYPED: Schema = {}

_PHONE_NUMBER = re.compile(r"\+[0-9]{7,}")


def settle(document: Document, container: Any, key: str | int, schema: Schema, definitions: Schema) -> None:
    """Put the written text back in a member, and in all that it holds, wherever its JSON Schema takes text."""
    value, options = container[key], _options(schema, definitions)
    if isinstance(value, dict | list):
        for member in value if isinstance(value, dict) else range(len(value)):
            inner = [found for option in options if (found := _of_member(option, member)) is not None]
            settle(document, value, member, {"anyOf": inner}, definitions)
        return
    written = document.spelling(container, key)
    if written is None or isinstance(value, str):
        return
    types = {kind for option in options for kind in _types(option)}
    if types == {"string"} or ("string" in types and written != as_text(value)):
        container[key] = written
    elif is_number(value) and written != as_text(value) and not types & {"number", "integer"}:
        _settle_untyped(document, container, key, written)


def keep_number_as_text(document: Document, container: dict[str, Any], key: str, *, always: bool = False) -> None:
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
